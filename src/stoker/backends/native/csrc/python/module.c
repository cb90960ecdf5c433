/* The module stoker.backends.native._kernels. _kernels.pyi describes it. */
#include "arrays.h"

#include <string.h>

const Kernels *find_kernels(const char *name) {
    const Kernels *sets[MAX_KERNEL_SETS];
    for (int i = 0, count = usable_kernels(sets); i < count; i++)
        if (!strcmp(sets[i]->name, name)) return sets[i];
    PyErr_Format(PyExc_ValueError, "this CPU cannot run the instruction set %s", name);
    return NULL;
}

PyObject *none_or_raise(const char *problem) {
    if (!problem) return Py_NewRef(Py_None);
    PyErr_SetString(problem == OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_ValueError, problem);
    return NULL;
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    const Kernels *sets[MAX_KERNEL_SETS];
    PyObject *names = PyList_New(0);
    for (int i = 0, count = usable_kernels(sets); names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(sets[i]->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *packed_size(PyObject *Py_UNUSED(module), PyObject *args) {
    int outputs, inputs, bits;
    if (!PyArg_ParseTuple(args, "iii", &outputs, &inputs, &bits)) return NULL;
    size_t bytes = packed_bytes(outputs, inputs, bits);
    return bytes ? PyLong_FromSize_t(bytes) : none_or_raise("the matrix's sizes are out of range");
}

static const char *pack_rows(const Kernels *kernels, Span values, int rows, int width, int bits,
                             bool is_rough, Span tiles) {
    size_t bytes = packed_bytes(rows, width, bits);
    if (!bytes || tiles.bytes != bytes || values.bytes != sizeof(float) * rows * width)
        return "the sizes of the values and the tiles do not agree";
    for (int row = 0; row < rows; row += PANEL) {
        uint8_t *panel = (uint8_t *)tiles.data + row / PANEL * packed_bytes(PANEL, width, bits);
        const float *first = (float *)values.data + (size_t)row * width;
        if (!kernels->pack_panel(first, min_int(PANEL, rows - row), width, bits, is_rough, panel))
            return "a weight is not finite";
    }
    return NULL;
}

static PyObject *pack(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name, *problem;
    PyObject *values_array, *tiles_array, *result = NULL;
    int rows, width, bits, is_rough = false;
    if (!PyArg_ParseTuple(args, "sO(ii)iO|p", &name, &values_array, &rows, &width, &bits,
                          &tiles_array, &is_rough))
        return NULL;
    const Kernels *kernels = find_kernels(name);
    Held *held = NULL;
    Span values, tiles;
    if (kernels && hold_array(&held, values_array, FLOATS, READ, &values) &&
        hold_array(&held, tiles_array, BYTES, WRITE, &tiles)) {
        PyThreadState *state = PyEval_SaveThread();
        problem = pack_rows(kernels, values, rows, width, bits, is_rough, tiles);
        PyEval_RestoreThread(state);
        result = none_or_raise(problem);
    }
    release_arrays(&held);
    return result;
}

static PyMethodDef functions[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"packed_size", packed_size, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition), *plan = PyType_FromSpec(&plan_spec);
    if (module &&
        (!plan || PyModule_AddObjectRef(module, "Plan", plan) < 0 ||
         PyModule_AddIntMacro(module, GROUP) < 0 || PyModule_AddIntMacro(module, PANEL) < 0 ||
         PyModule_AddIntMacro(module, BLOCK) < 0 || PyModule_AddIntMacro(module, THIN) < 0 ||
         PyModule_AddIntMacro(module, ROUTER_PANEL) < 0))
        Py_CLEAR(module);
    Py_XDECREF(plan);
    return module;
}
