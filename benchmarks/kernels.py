"""Time each of our kernels beside a plain copy, with no peers. Usage: kernels.py [REGEX]"""

from run import main

if __name__ == "__main__":
    raise SystemExit(main(group="kernels"))
