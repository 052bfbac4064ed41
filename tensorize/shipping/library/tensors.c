/* Checks the caller's tensors, and makes those that it gets back. */
#include "export.h"

/* As DLPack asks of a tensor's address. */
enum { ALIGNMENT = 256 };

static int is_on_gpu(const DLTensor *tensor) {
  return tensor->device.device_type == kDLCUDA || tensor->device.device_type == kDLCUDAManaged;
}

static void spell_type(DLDataType type) {
  static const char *const names[] = {"int",    "uint",    "float", "handle",
                                      "bfloat", "complex", "bool"};
  if (type.code < sizeof names / sizeof *names) fail_further("%s%d", names[type.code], type.bits);
  else fail_further("of DLPack's type %d", type.code);
  if (type.lanes != 1) fail_further(" with %d lanes", type.lanes);
}

int check_tensor(const struct loaded *loaded, const DLTensor *tensor, const tz_tensor_info *info,
                 const char *role) {
  DLDataType type = tensor->dtype, wanted = info->dtype;
  DLDevice device = tensor->device;
  if (type.code != wanted.code || type.bits != wanted.bits || type.lanes != 1) {
    fail("The %s '%s' is ", role, info->name), spell_type(type);
    return fail_further(", and the model has %s for it. Convert it.", info->dtype_text);
  }
  if (is_on_gpu(tensor) && loaded->platform == &ON_CUDA) {
    if (device.device_type == kDLCUDA && device.device_id != loaded->gpu)
      return fail("The %s '%s' is on GPU %d, and the model runs on GPU %d. Move it there, or "
                  "choose the GPU with CUDA_VISIBLE_DEVICES.", role, info->name, device.device_id,
                  loaded->gpu);
  } else if (device.device_type != kDLCPU && device.device_type != kDLCUDAHost)
    return fail("The %s '%s' is on a device of DLPack type %d, which the model cannot reach. Put "
                "it in host memory, as kDLCPU.", role, info->name, device.device_type);
  if (tensor->ndim != info->ndim)
    return fail(
        "The %s '%s' has a shape of %d dimensions, and the model has %s for it. Reshape it.", role,
        info->name, tensor->ndim, info->shape_text);
  if (tensor->ndim && !tensor->shape)
    return fail("The shape of the %s '%s' is a null pointer. Set it.", role, info->name);
  int is_empty = 0;
  for (int axis = 0; axis < tensor->ndim; axis++) is_empty |= tensor->shape[axis] == 0;
  if (tensor->data || is_empty) return 0;
  return fail("The data of the %s '%s' is a null pointer. Set it.", role, info->name);
}

/* Gives whether kernels can use it as it lies. */
static int as_span(const DLTensor *tensor, struct span *span) {
  word item_bytes = tensor->dtype.bits / 8, count = 1;
  int is_dense = 1;
  for (int axis = tensor->ndim; axis--; count *= tensor->shape[axis])
    is_dense &= !tensor->strides || tensor->shape[axis] == 1 || tensor->strides[axis] == count;
  void *data = (void *)((uintptr_t)tensor->data + tensor->byte_offset);
  *span = (struct span){data, 0, count * item_bytes, is_on_gpu(tensor)};
  return !count || (is_dense && (uintptr_t)data % item_bytes == 0);
}

static char *gather(char *to, const char *from, const DLTensor *tensor, int axis) {
  word item_bytes = tensor->dtype.bits / 8;
  if (axis == tensor->ndim) return mempcpy(to, from, item_bytes);
  for (word at = 0; at < tensor->shape[axis]; at++)
    to = gather(to, from + at * tensor->strides[axis] * item_bytes, tensor, axis + 1);
  return to;
}

int take_input(const DLTensor *tensor, const tz_tensor_info *info, struct span *span) {
  if (as_span(tensor, span)) return 0;
  if (span->is_on_gpu)
    return fail("The input '%s' is on the GPU and is not contiguous. Copy it.", info->name);
  if (!(span->copy = malloc(span->bytes))) return fail_for_memory();
  tensor->strides ? gather(span->copy, span->data, tensor, 0)
                  : memcpy(span->copy, span->data, span->bytes);
  span->data = span->copy;
  return 0;
}

int take_output(const struct session *session, word at, const DLTensor *tensor, struct span *span) {
  const struct tensor *output = session->program->outputs.at + at;
  const char *name = text_at(session->program, output->name);
  if (output->is_late)
    return fail("Only the run finds out the shape of the output '%s'. Call tz_run.", name);
  word due[tensor->ndim + 1];
  int fits = 1;
  for (int axis = 0; axis < tensor->ndim; axis++)
    fits &= (due[axis] = output_extent(session, at, axis)) == tensor->shape[axis];
  if (!fits) {
    fail("The output '%s' has the shape ", name), spell_shape((struct list){due, tensor->ndim});
    return fail_further(". Give a tensor of that shape.");
  }
  if (as_span(tensor, span)) return 0;
  return fail("The output '%s' is not contiguous and aligned. Give one that is.", name);
}

static void delete_output(DLManagedTensor *tensor) { free(tensor); }

/* One block: the description, the shape, the strides and the data. */
static DLManagedTensor *new_tensor(DLDataType type, int rank, word bytes) {
  word head =
      (sizeof(DLManagedTensor) + 2 * rank * sizeof(word)) / ALIGNMENT * ALIGNMENT + ALIGNMENT;
  DLManagedTensor *made =
      aligned_alloc(ALIGNMENT, head + bytes / ALIGNMENT * ALIGNMENT + ALIGNMENT);
  if (!made) return fail_for_memory(), NULL;
  word *shape = (word *)(made + 1);
  *made = (DLManagedTensor){{(char *)made + head, {kDLCPU, 0}, rank, type, shape, shape + rank, 0},
                            0, delete_output};
  return made;
}

DLManagedTensor *new_output(const tz_tensor_info *info, word bytes) {
  return check_room(bytes) ? 0 : new_tensor(info->dtype, info->ndim, bytes);
}

DLManagedTensor *finished(const struct session *session, word at, DLManagedTensor *made,
                          word bytes) {
  DLTensor *tensor = &made->dl_tensor;
  word count = 1, rank = tensor->ndim;
  for (int axis = rank; axis--; count *= tensor->shape[axis])
    tensor->shape[axis] = output_extent(session, at, axis), tensor->strides[axis] = count;
  word used = count * (tensor->dtype.bits / 8);
  /* A small result does not keep a large block alive. */
  DLManagedTensor *smaller = 4 * used < bytes ? new_tensor(tensor->dtype, rank, used) : 0;
  if (!smaller) return made;
  memcpy(smaller->dl_tensor.shape, tensor->shape, 2 * rank * sizeof(word));
  memcpy(smaller->dl_tensor.data, tensor->data, used);
  return free(made), smaller;
}
