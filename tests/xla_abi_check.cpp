// Compiles only if csrc/bindings/xla_abi.h agrees with a jaxlib's header.

#include "bindings/xla_abi.h"
#include "xla/ffi/api/c_api.h"

using namespace te::xla;

#define SAME_FIELD(Ours, ours, Theirs, theirs)                                \
  static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(XLA_FFI_##Theirs::theirs))
#define SAME_VALUE(ours, theirs) static_assert(int(ours) == int(XLA_FFI_##theirs))

static_assert(kMajorVersion == XLA_FFI_API_MAJOR && kMinorVersion <= XLA_FFI_API_MINOR);

SAME_VALUE(kMetadataExtension, Extension_Metadata);
SAME_VALUE(kArrayAttribute, AttrType_ARRAY);
SAME_VALUE(kScalarAttribute, AttrType_SCALAR);
SAME_VALUE(kCommandBufferCompatible, HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
SAME_VALUE(kInitializeStage, ExecutionStage_INITIALIZE);
SAME_VALUE(kS32, DataType_S32);
SAME_VALUE(kS64, DataType_S64);
SAME_VALUE(kU8, DataType_U8);
SAME_VALUE(kU32, DataType_U32);
SAME_VALUE(kF16, DataType_F16);
SAME_VALUE(kF32, DataType_F32);
SAME_VALUE(kBf16, DataType_BF16);
SAME_VALUE(kInvalidArgument, Error_Code_INVALID_ARGUMENT);
SAME_VALUE(kUnimplemented, Error_Code_UNIMPLEMENTED);
SAME_VALUE(kInternal, Error_Code_INTERNAL);

SAME_FIELD(Version, minor, Api_Version, minor_version);
SAME_FIELD(Metadata, version, Metadata, api_version);
SAME_FIELD(Metadata, traits, Metadata, traits);
SAME_FIELD(MetadataExtension, extension, Metadata_Extension, extension_base);
SAME_FIELD(MetadataExtension, metadata, Metadata_Extension, metadata);
SAME_FIELD(Buffer, type, Buffer, dtype);
SAME_FIELD(Buffer, data, Buffer, data);
SAME_FIELD(Buffer, rank, Buffer, rank);
SAME_FIELD(Buffer, shape, Buffer, dims);
SAME_FIELD(Buffers, count, Args, size);
SAME_FIELD(Buffers, items, Args, args);
SAME_FIELD(Buffers, items, Rets, rets);
SAME_FIELD(Name, length, ByteSpan, len);
SAME_FIELD(Scalar, data, Scalar, value);
SAME_FIELD(Array, count, Array, size);
SAME_FIELD(Array, data, Array, data);
SAME_FIELD(Attributes, kinds, Attrs, types);
SAME_FIELD(Attributes, names, Attrs, names);
SAME_FIELD(Attributes, items, Attrs, attrs);
SAME_FIELD(NewError, message, Error_Create_Args, message);
SAME_FIELD(NewError, code, Error_Create_Args, errc);
SAME_FIELD(StreamQuery, context, Stream_Get_Args, ctx);
SAME_FIELD(StreamQuery, stream, Stream_Get_Args, stream);
SAME_FIELD(Api, make_error, Api, XLA_FFI_Error_Create);
SAME_FIELD(Api, find_stream, Api, XLA_FFI_Stream_Get);
SAME_FIELD(CallFrame, api, CallFrame, api);
SAME_FIELD(CallFrame, context, CallFrame, ctx);
SAME_FIELD(CallFrame, stage, CallFrame, stage);
SAME_FIELD(CallFrame, arguments, CallFrame, args);
SAME_FIELD(CallFrame, results, CallFrame, rets);
SAME_FIELD(CallFrame, attributes, CallFrame, attrs);
