/* The runtime as a Python module. `_native.pyi` describes its functions. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include "cpu.h"

static PyObject *bad_input, *missing_tool;

/* A session whose device is in Python. `place` is lent for one call. */
struct hosted { struct session session; PyObject *place; };

static PyObject *raised(PyObject *kind) {
  if (PyErr_Occurred()) return 0;
  PyObject *text = PyUnicode_DecodeUTF8(last_error(), strlen(last_error()), "replace");
  if (text) PyErr_SetObject(kind, text), Py_DECREF(text);
  return 0;
}

static void *held(PyObject *capsule) { return PyCapsule_GetPointer(capsule, 0); }

/* A capsule's context is what must live as long as it does. */
#define DESTRUCTOR(name, release) \
  static void name(PyObject *capsule) { \
    release(held(capsule)); \
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule)); \
  }
DESTRUCTOR(drop_program, free)
DESTRUCTOR(drop_kernels, free_kernels)
DESTRUCTOR(drop_session, free_session)

static PyObject *capsule_of(void *pointer, PyCapsule_Destructor drop, PyObject *keeps) {
  PyObject *capsule = PyCapsule_New(pointer, 0, drop);
  if (capsule) PyCapsule_SetContext(capsule, Py_NewRef(keeps));
  return capsule;
}

static PyObject *tuple_of(const word *numbers, word count) {
  PyObject *made = PyTuple_New(count);
  for (word at = 0; made && at < count; at++)
    PyTuple_SetItem(made, at, PyLong_FromLongLong(numbers[at]));
  return made;
}

static int words_of(PyObject *tuple, word *numbers, word count) {
  for (word at = 0; at < count; at++) {
    PyObject *item = PyTuple_GetItem(tuple, at);
    if (!item || ((numbers[at] = PyLong_AsLongLong(item)) == -1 && PyErr_Occurred())) return -1;
  }
  return 0;
}

/* Of an array, or of a tuple that starts with an address. */
static int address_of(PyObject *tensor, void **address) {
  Py_buffer view;
  if (!tensor) return -1;
  if (PyTuple_Check(tensor)) {
    *address = PyLong_AsVoidPtr(PyTuple_GetItem(tensor, 0));
    return PyErr_Occurred() ? -1 : 0;
  }
  if (PyObject_GetBuffer(tensor, &view, PyBUF_SIMPLE)) return -1;
  *address = view.buf;
  PyBuffer_Release(&view);
  return 0;
}

#define FUNCTION(name, wanted) \
  static PyObject *name##_body(PyObject *const *); \
  static PyObject *py_##name(PyObject *module, PyObject *const *arguments, Py_ssize_t count) { \
    if (count != wanted) return PyErr_Format(PyExc_TypeError, #name " takes %d", wanted); \
    return name##_body(arguments); \
  } \
  static PyObject *name##_body(PyObject *const *arguments)

FUNCTION(program, 1) {
  const char *words = PyBytes_AsString(arguments[0]);
  struct program *program = words ? malloc(sizeof *program) : 0;
  if (!program) return words ? PyErr_NoMemory() : 0;
  read_program(program, (const word *)words);
  return capsule_of(program, drop_program, arguments[0]);
}

FUNCTION(open_library, 1) {
  char name[NAME_BYTES];
  void *library = open_library(PyBytes_AsString(arguments[0]), PyBytes_Size(arguments[0]), name);
  return library ? Py_BuildValue("Ns", PyLong_FromVoidPtr(library), name) : raised(missing_tool);
}

FUNCTION(kernels, 2) {
  struct kernels *kernels = find_kernels(held(arguments[0]), PyLong_AsVoidPtr(arguments[1]));
  return kernels ? capsule_of(kernels, drop_kernels, arguments[0]) : raised(missing_tool);
}

FUNCTION(cpu_session, 3) {
  void *weights;
  if (address_of(arguments[2], &weights)) return 0;
  void *session = new_cpu_session(held(arguments[0]), held(arguments[1]), weights, 1);
  return session ? capsule_of(session, drop_session, arguments[1]) : raised(bad_input);
}

static int place_in_python(struct session *session, const struct layout *layout) {
  const struct program *program = session->program;
  word buffers = program->buffers.count, kernels = program->kernels.count, blocks[kernels + 1];
  for (word at = 0; at < kernels; at++) blocks[at] = blocks_of(program, layout, at);
  PyObject *result = PyObject_CallFunction(
      ((struct hosted *)session)->place, "NNNLL", tuple_of(layout->bytes, buffers),
      tuple_of(layout->starts, buffers), tuple_of(blocks, kernels), (long long)layout->arena_bytes,
      (long long)layout->state_bytes);
  if (result) return Py_DECREF(result), 0;
  if (PyErr_ExceptionMatches(PyExc_MemoryError)) return PyErr_Clear(), fail_for_memory();
  PyObject *kind, *error, *trace, *text;
  PyErr_Fetch(&kind, &error, &trace), PyErr_NormalizeException(&kind, &error, &trace);
  if ((text = PyObject_Str(error))) fail("%s", PyUnicode_AsUTF8AndSize(text, 0) ?: "");
  Py_XDECREF(text), PyErr_Restore(kind, error, trace);
  return -1;
}

static const struct device HOSTED = {sizeof(struct hosted), place_in_python};

FUNCTION(hosted_session, 1) {
  struct session *session = new_session(held(arguments[0]), &HOSTED);
  return session ? capsule_of(session, drop_session, arguments[0]) : raised(bad_input);
}

static struct session *session_with(PyObject *capsule, PyObject *place) {
  struct session *session = held(capsule);
  if (session->device == &HOSTED) ((struct hosted *)session)->place = place;
  return session;
}

/* Until the run is over, one that is late is flat, and as long as its room. */
static PyObject *shapes_of(const struct session *session, int is_over) {
  const struct program *program = session->program;
  PyObject *shapes = PyList_New(program->outputs.count);
  for (word at = 0; shapes && at < program->outputs.count; at++) {
    const struct tensor *output = program->outputs.at + at;
    word rank = list_at(program, output->shape).count, extents[rank + 1];
    if (output->is_late && !is_over)
      rank = 1, extents[0] = output_bytes(session, at) / output->item_bytes;
    else for (word axis = 0; axis < rank; axis++) extents[axis] = output_extent(session, at, axis);
    PyList_SetItem(shapes, at, tuple_of(extents, rank));
  }
  return shapes;
}

FUNCTION(reserve, 3) {
  struct session *session = session_with(arguments[0], arguments[1]);
  word sizes[session->program->symbols.count + 1];
  if (words_of(arguments[2], sizes, session->program->symbols.count)) return 0;
  return reserve(session, sizes) ? raised(bad_input) : Py_NewRef(Py_None);
}

static int prepare_for(struct session *session, PyObject *shapes) {
  word count = session->program->inputs.count, total = 0;
  for (word at = 0, rank; at < count; at++, total += rank) {
    PyObject *shape = PyList_GetItem(shapes, at);
    if (!shape || (rank = PyTuple_Size(shape)) < 0) return -1;
  }
  struct list lists[count + 1];
  word extents[total + 1], *next = extents;
  for (word at = 0; at < count; next += lists[at++].count) {
    lists[at] = (struct list){next, PyTuple_Size(PyList_GetItem(shapes, at))};
    if (words_of(PyList_GetItem(shapes, at), next, lists[at].count)) return -1;
  }
  return prepare(session, lists);
}

FUNCTION(prepare, 3) {
  struct session *session = session_with(arguments[0], arguments[1]);
  int failed = arguments[2] == Py_None ? prepare(session, 0) : prepare_for(session, arguments[2]);
  return failed ? raised(bad_input) : shapes_of(session, 0);
}

FUNCTION(conclude, 2) {
  struct session *session = session_with(arguments[0], arguments[1]);
  int status = conclude(session);
  if (status >= 0) return status ? shapes_of(session, 0) : Py_NewRef(Py_None);
  if (PyErr_Occurred() && PyErr_ExceptionMatches(bad_input)) PyErr_Clear(); /* ours quotes it */
  return raised(bad_input);
}

FUNCTION(output_shapes, 1) { return shapes_of(held(arguments[0]), 1); }

FUNCTION(table, 1) {
  struct session *session = held(arguments[0]);
  word bytes = (2 * session->program->symbols.count + STOP_WORDS) * sizeof(int32_t);
  return PyMemoryView_FromMemory((char *)session->table, bytes, PyBUF_WRITE);
}

FUNCTION(run, 6) {
  struct cpu_session *own = held(arguments[0]);
  const struct program *program = own->session.program;
  void *inputs[program->inputs.count + 1], *outputs[program->outputs.count + 1];
  for (word at = 0; at < program->inputs.count; at++)
    if (address_of(PyList_GetItem(arguments[1], at), inputs + at)) return 0;
  for (word at = 0; at < program->outputs.count; at++)
    if (address_of(PyList_GetItem(arguments[2], at), outputs + at)) return 0;
  word team[2] = {0, 0}, threads = PyLong_AsLong(arguments[3]);
  if (PyErr_Occurred() || (arguments[4] != Py_None && words_of(arguments[4], team, 2))) return 0;
  own->run.threads = LESSER(threads, MOST_THREADS), own->run.is_timed = arguments[5] == Py_True;
  own->run.team = (struct team){(void *)team[0], (void *)team[1]};
  PyThreadState *thread = PyEval_SaveThread();
  int failed = run_on_cpu(own, inputs, outputs);
  PyEval_RestoreThread(thread);
  if (failed) return raised(bad_input);
  PyObject *times = PyList_New(own->run.timed);
  for (word at = 0; times && at < own->run.timed; at++) {
    struct timed timed = own->run.times[at];
    PyList_SetItem(times, at, Py_BuildValue("Ld", (long long)timed.step, timed.seconds));
  }
  return times;
}

struct python_walker { struct walker walker; PyObject *launch, *read; };

static int launch_in_python(struct walker *walker, word first, word end) {
  PyObject *launch = ((struct python_walker *)walker)->launch;
  PyObject *result = PyObject_CallFunction(launch, "LL", (long long)first, (long long)end);
  return result ? (Py_DECREF(result), 0) : -1;
}

static int read_in_python(struct walker *walker, word slot, int64_t *value) {
  PyObject *read = ((struct python_walker *)walker)->read;
  PyObject *result = PyObject_CallFunction(read, "L", (long long)slot);
  if (result) *value = PyLong_AsLongLong(result), Py_DECREF(result);
  return PyErr_Occurred() ? -1 : 0;
}

FUNCTION(walk, 4) {
  const struct program *program = held(arguments[0]);
  struct python_walker own = {{launch_in_python, read_in_python}, arguments[2], arguments[3]};
  void *table;
  if (address_of(arguments[1], &table)) return 0;
  return walk(program, 0, program->flow_end, table, &own.walker) < 0 ? 0 : Py_NewRef(Py_None);
}

FUNCTION(stop, 1) {
  int caller = PyLong_AsLong(arguments[0]);
  PyThreadState *thread = PyEval_SaveThread();
  stop_run(caller);
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

#define LISTED(name) {#name, (PyCFunction)(void *)py_##name, METH_FASTCALL}
static PyMethodDef FUNCTIONS[] = {
    LISTED(program), LISTED(open_library), LISTED(kernels), LISTED(cpu_session),
    LISTED(hosted_session), LISTED(reserve), LISTED(prepare), LISTED(conclude),
    LISTED(output_shapes), LISTED(table), LISTED(run), LISTED(walk), LISTED(stop), {0}};
static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_native", 0, -1, FUNCTIONS};

PyMODINIT_FUNC PyInit__native(void) {
  PyObject *errors = PyImport_ImportModule("tensorize.support.errors");
  if (!errors) return 0;
  bad_input = PyObject_GetAttrString(errors, "TensorizeError");
  missing_tool = PyObject_GetAttrString(errors, "MissingToolError");
  Py_DECREF(errors);
  return bad_input && missing_tool ? PyModule_Create(&MODULE) : 0;
}
