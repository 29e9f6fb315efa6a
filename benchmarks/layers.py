"""Time a training step of our layers in eager mode, with no peers. Usage: layers.py [REGEX]"""

from run import main

if __name__ == "__main__":
    raise SystemExit(main(group="layers"))
