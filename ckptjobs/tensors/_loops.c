/* Arithmetic of several steps in one pass over memory, without the GIL.
 * `fused.py` and `groups.py` say what each loop computes.
 *
 * This is plain C that the compiler vectorises, for x86-64 with AVX2 or AVX-512. A row goes through a few hundred
 * floats that stay in the first cache: `load` widens them, a loop changes them, and `store` rounds them. */

#include <Python.h>
#include <float.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (Py_ssize_t i = 0; i < (count); i++)
#define UNROLLED(i, count) _Pragma("GCC unroll 8") EACH(i, count)

enum { RUN = 256 };
enum Kind { FLOAT32, BFLOAT16, FLOAT16, FLOAT8 };
enum Code { E4M3, INT8, INT4, E2M1, E2M1_TIES_AWAY };
enum Loop { PEAKS, ENCODE, DECODE, ADD_PRODUCT, STEPS, TRANSPOSE, LACKS };

/* A tensor may begin at any byte of a file's block. */
typedef uint16_t __attribute__((aligned(1), may_alias)) u16;
typedef uint32_t __attribute__((aligned(1), may_alias)) u32;

typedef struct {
    char *data;
    Py_ssize_t rows, columns, pitch, size;
} Matrix;

typedef struct {
    enum Loop loop;
    enum Kind from, to;
    enum Code code;
    Matrix source, out, factors, multipliers, left, right;
    Py_ssize_t height, width, top, lead; /* a group's size, and how far into its group the first element lies */
    double *panels, *sums;
    uint32_t mask, bits;
} Job;

INLINE void *at(const Matrix *matrix, Py_ssize_t row, Py_ssize_t column) {
    return matrix->data + row * matrix->pitch + column * matrix->size;
}

INLINE uint32_t bits_of(float value) { return (union { float value; uint32_t bits; }){.value = value}.bits; }
INLINE float float_of(uint32_t bits) { return (union { float value; uint32_t bits; }){.bits = bits}.value; }
INLINE uint32_t least(uint32_t one, uint32_t other) { return one < other ? one : other; }
INLINE uint32_t most(uint32_t one, uint32_t other) { return one > other ? one : other; }

/* Conversions. A small float has `width` bits, of which `fraction` follow the point. */

/* Read as a normal number, a subnormal one has a leading 1 that is not there and half its worth. */
INLINE float widen(uint32_t bits, int width, int fraction, uint32_t bias) {
    uint32_t sign = bits >> (width - 1) << 31, magnitude = bits & ((1u << (width - 1)) - 1);
    uint32_t normal = (magnitude << (23 - fraction)) + ((127 - bias) << 23);
    float subnormal = 2 * float_of(normal) - float_of((128 - bias) << 23);
    return float_of(least(normal, bits_of(subnormal)) | sign);
}

/* The last digit of `anchor` is worth the small float's, so adding it rounds to the nearest even. */
INLINE uint32_t narrow(float value, int width, int fraction, uint32_t bias, float largest) {
    int dropped = 23 - fraction;
    uint32_t magnitude = least(bits_of(value) & 0x7FFFFFFF, bits_of(largest));
    uint32_t anchor = most(magnitude & 0x7F800000, (128 - bias) << 23) + (dropped << 23);
    uint32_t steps = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
    uint32_t below = (anchor - ((128 - bias + dropped) << 23)) >> dropped;
    return (below + steps) | bits_of(value) >> 31 << (width - 1);
}

/* Gives 0 if it met a value that is not finite and that `values` does not show as such. */
INLINE int load(enum Kind kind, const void *source, float *restrict values, Py_ssize_t count) {
    const u16 *halves = source;
    const uint8_t *bytes = source;
    uint16_t odd_half = 0;
    uint8_t odd_byte = 0;
    if (kind == FLOAT32) memcpy(values, source, count * sizeof(float));
    if (kind == BFLOAT16) EACH(i, count) values[i] = float_of((uint32_t)halves[i] << 16);
    if (kind == FLOAT16) EACH(i, count) {
        values[i] = widen(halves[i], 16, 10, 15);
        odd_half |= (halves[i] & 0x7C00) + 0x400;
    }
    if (kind == FLOAT8) EACH(i, count) {
        values[i] = widen(bytes[i], 8, 3, 7);
        odd_byte |= (bytes[i] & 0x7F) + 1;
    }
    return odd_half < 0x8000 && odd_byte < 0x80;
}

/* Gives 0 if a value is not finite, or too large for float16. */
INLINE int store(enum Kind kind, const float *restrict values, void *out, Py_ssize_t count) {
    uint32_t peak = 0;
    EACH(i, count) peak = most(peak, bits_of(values[i]) & 0x7FFFFFFF);
    if (kind == FLOAT32) memcpy(out, values, count * sizeof(float));
    if (kind == BFLOAT16) EACH(i, count) {
        uint32_t bits = bits_of(values[i]);
        ((u16 *)out)[i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
    if (kind == FLOAT16) EACH(i, count) ((u16 *)out)[i] = narrow(values[i], 16, 10, 15, 65504);
    return peak <= bits_of(kind == FLOAT16 ? 65504.0f : FLT_MAX);
}

/* Groups of values that share a scale */

/* The short loops are kept rolled, so that each becomes one vector's reduction. */
#define GROUP_PEAKS(name, Element, Value, without_sign) \
    INLINE Value name##_of(const Element *values, Py_ssize_t count, Value peak) { \
        _Pragma("GCC unroll 1") EACH(i, count) { \
            Value magnitude = values[i] & without_sign; \
            peak = magnitude > peak ? magnitude : peak; \
        } \
        return peak; \
    } \
    INLINE int name(const Job *job) { \
        Py_ssize_t width = job->width, whole = job->source.columns / width, rest = job->source.columns % width; \
        EACH(row, job->source.rows) { \
            const Element *values = at(&job->source, row, 0); \
            Element *out = at(&job->out, row / job->height, 0); \
            if (width == 16) EACH(group, whole) out[group] = name##_of(values + 16 * group, 16, out[group]); \
            else if (width == 32) EACH(group, whole) out[group] = name##_of(values + 32 * group, 32, out[group]); \
            else EACH(group, whole) out[group] = name##_of(values + width * group, width, out[group]); \
            if (rest) out[whole] = name##_of(values + width * whole, rest, out[whole]); \
        } \
        return 1; \
    }
GROUP_PEAKS(peaks_2, u16, uint16_t, 0x7FFF)
GROUP_PEAKS(peaks_4, u32, uint32_t, 0x7FFFFFFF)

INLINE void fill_16(float *out, float number) { _Pragma("GCC unroll 1") EACH(i, 16) out[i] = number; }

/* For each element of a run, its group's number. `out` has room for 15 more. */
INLINE void spread(const Job *job, const Matrix *of_groups, Py_ssize_t row, Py_ssize_t column, Py_ssize_t count,
                   float *restrict out) {
    Py_ssize_t width = job->width, first = job->lead + column;
    const float *next = at(of_groups, (job->top + row) / job->height, first / width);
    if (width == 16 && first % 16 == 0) {
        EACH(group, (count + 15) / 16) fill_16(out + 16 * group, next[group]);
        return;
    }
    for (Py_ssize_t done = 0, stop = width - first % width; done < count; done = stop, stop += width) {
        float number = *next++;
        for (Py_ssize_t end = Py_MIN(stop, count); done < end; done += 16) fill_16(out + done, number);
    }
}

INLINE int is_nibble(enum Code code) { return code >= INT4; }

INLINE void round_to(enum Kind kind, float *values, Py_ssize_t count) {
    if (kind == BFLOAT16) EACH(i, count) {
        uint32_t bits = bits_of(values[i]);
        values[i] = float_of((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
    }
    if (kind == FLOAT16) EACH(i, count) values[i] = widen(narrow(values[i], 16, 10, 15, 65504), 16, 10, 15);
}

/* The nearest of the integers from -half to half - 1, plus half. */
INLINE uint32_t biased_integer(float value, int32_t half) {
    uint32_t bits = bits_of(value);
    float bounded = float_of(least(bits & 0x7FFFFFFF, bits_of(half)) | (bits & 0x80000000));
    return least(bits_of(bounded + 0x1.8p23f) - bits_of(0x1.8p23f) + half, 2 * half - 1);
}

INLINE void to_codes(enum Code code, const float *restrict values, uint32_t *restrict codes, Py_ssize_t count) {
    if (code == E4M3) EACH(i, count) codes[i] = narrow(values[i], 8, 3, 7, 448);
    if (code == INT8) EACH(i, count) codes[i] = biased_integer(values[i], 128);
    if (code == INT4) EACH(i, count) codes[i] = biased_integer(values[i], 8);
    if (code == E2M1) EACH(i, count) codes[i] = narrow(values[i] + 0.0f, 4, 1, 1, 6); /* the sum is never -0 */
    if (code == E2M1_TIES_AWAY) EACH(i, count) codes[i] = narrow(float_of(bits_of(values[i]) | 1), 4, 1, 1, 6);
}

INLINE void from_codes(enum Code code, const uint32_t *restrict codes, float *restrict values, Py_ssize_t count) {
    if (code == E4M3) EACH(i, count) values[i] = widen(codes[i], 8, 3, 7);
    if (code == INT8) EACH(i, count) values[i] = (int32_t)codes[i] - 128;
    if (code == INT4) EACH(i, count) values[i] = (int32_t)codes[i] - 8;
    if (code >= E2M1) EACH(i, count) values[i] = widen(codes[i], 4, 1, 1);
}

/* `to` is what the quotients are rounded to. */
INLINE int encode(const Job *job) {
    float values[RUN] __attribute__((aligned(64))), scaled[RUN + 16] __attribute__((aligned(64)));
    float scales[RUN + 16] __attribute__((aligned(64)));
    uint32_t codes[RUN] __attribute__((aligned(64)));
    double errors[RUN] __attribute__((aligned(64))) = {0}, squares[RUN] __attribute__((aligned(64))) = {0};
    int in_pairs = is_nibble(job->code);
    EACH(row, job->source.rows) for (Py_ssize_t column = 0; column < job->source.columns; column += RUN) {
        Py_ssize_t count = Py_MIN(RUN, job->source.columns - column);
        uint8_t *restrict out = at(&job->out, row, column >> in_pairs);
        if (!load(job->from, at(&job->source, row, column), values, count)) return 0;
        spread(job, &job->factors, row, column, count, scales);
        if (job->multipliers.data) {
            spread(job, &job->multipliers, row, column, count, scaled);
            EACH(i, count) scaled[i] *= values[i];
        } else {
            EACH(i, count) scaled[i] = values[i] / scales[i];
        }
        round_to(job->to, scaled, count);
        to_codes(job->code, scaled, codes, count);
        if (in_pairs) EACH(i, count / 2) out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
        else EACH(i, count) out[i] = codes[i];
        from_codes(job->code, codes, scaled, count);
        EACH(i, count) {
            double value = values[i], error = value - (double)scaled[i] * scales[i];
            errors[i] += error * error;
            squares[i] += value * value;
        }
    }
    EACH(i, RUN) job->sums[0] += errors[i], job->sums[1] += squares[i];
    return 1;
}

INLINE int decode(const Job *job) {
    float values[RUN] __attribute__((aligned(64))), scales[RUN + 16] __attribute__((aligned(64)));
    uint32_t codes[RUN] __attribute__((aligned(64)));
    int in_pairs = is_nibble(job->code);
    EACH(row, job->out.rows) for (Py_ssize_t column = 0; column < job->out.columns; column += RUN) {
        Py_ssize_t count = Py_MIN(RUN, job->out.columns - column);
        const uint8_t *bytes = at(&job->source, row, column >> in_pairs);
        if (job->code == E4M3) {
            if (!load(FLOAT8, bytes, values, count)) return 0;
        } else {
            if (in_pairs) EACH(i, count / 2) codes[2 * i] = bytes[i] & 15, codes[2 * i + 1] = bytes[i] >> 4;
            else EACH(i, count) codes[i] = bytes[i];
            from_codes(job->code, codes, values, count);
        }
        spread(job, &job->factors, row, column, count, scales);
        EACH(i, count) values[i] *= scales[i];
        if (!store(job->to, values, at(&job->out, row, column), count)) return 0;
    }
    return 1;
}

/* Other loops */

enum { ROWS = 4, WIDE = 32, NARROW = 8 };

/* The product of ROWS rows and a panel of `width` columns, which fits the registers. */
#define PANEL_PRODUCT(name, width, lanes) \
    INLINE void name(const double *const left[], const double *panel, Py_ssize_t rank, double sums[][WIDE]) { \
        typedef double Vector __attribute__((vector_size(8 * lanes), aligned(8), may_alias)); \
        Vector held[ROWS][width / lanes] = {{{0}}}; \
        EACH(k, rank) UNROLLED(r, ROWS) UNROLLED(i, width / lanes) { \
            held[r][i] += left[r][k] * ((const Vector *)(panel + k * width))[i]; \
        } \
        UNROLLED(r, ROWS) UNROLLED(i, width / lanes) ((Vector *)sums[r])[i] = held[r][i]; \
    }
PANEL_PRODUCT(wide_product, WIDE, 8)
PANEL_PRODUCT(narrow_product, NARROW, 4)

/* Each run of `right` is first copied to panels, as its own rows lie too far apart for the cache. */
INLINE int add_product(const Job *job, int width) {
    float values[ROWS][RUN] __attribute__((aligned(64))) = {{0}};
    Py_ssize_t rank = job->right.rows, last = job->out.rows - 1;
    for (Py_ssize_t column = 0; column < job->out.columns; column += RUN) {
        Py_ssize_t count = Py_MIN(RUN, job->out.columns - column);
        EACH(k, rank) for (Py_ssize_t first = 0; first < count; first += width) {
            memcpy(job->panels + first * rank + k * width, at(&job->right, k, column + first),
                   Py_MIN(width, count - first) * sizeof(double));
        }
        for (Py_ssize_t top = 0; top <= last; top += ROWS) {
            const double *left[ROWS];
            EACH(r, ROWS) {
                Py_ssize_t row = Py_MIN(top + r, last), next = Py_MIN(row + ROWS, last);
                left[r] = at(&job->left, row, 0);
                if (!load(job->from, at(&job->source, row, column), values[r], count)) return 0;
                for (Py_ssize_t i = 0; i < count; i += 32) {
                    __builtin_prefetch(at(&job->source, next, column + i));
                    __builtin_prefetch(at(&job->out, row, column + i), 1);
                }
            }
            for (Py_ssize_t first = 0; first < count; first += width) {
                double sums[ROWS][WIDE] __attribute__((aligned(64)));
                if (width == WIDE) wide_product(left, job->panels + first * rank, rank, sums);
                else narrow_product(left, job->panels + first * rank, rank, sums);
                EACH(r, ROWS) EACH(i, width) values[r][first + i] = (float)(sums[r][i] + values[r][first + i]);
            }
            EACH(r, Py_MIN(ROWS, last + 1 - top)) {
                if (!store(job->to, values[r], at(&job->out, top + r, column), count)) return 0;
            }
        }
    }
    return 1;
}

INLINE int steps(const Job *job) {
    float values[RUN] __attribute__((aligned(64)));
    int32_t rounded[RUN] __attribute__((aligned(64)));
    int in_pairs = job->out.columns < job->source.columns, top = in_pairs ? 7 : 127;
    EACH(row, job->out.rows) for (Py_ssize_t column = 0; column < job->source.columns; column += RUN) {
        Py_ssize_t count = Py_MIN(RUN, job->source.columns - column);
        float divisor = *(float *)at(&job->factors, row, 0);
        uint8_t *out = at(&job->out, row, column >> in_pairs);
        load(FLOAT16, at(&job->source, row, column), values, count);
        EACH(i, count) {
            float quotient = float_of((bits_of(values[i] / divisor) + 0x1000) & 0xFFFFE000);
            int32_t whole = bits_of(quotient + 0x1.8p23f) - bits_of(0x1.8p23f);
            whole = Py_MIN(whole, top);
            rounded[i] = Py_MAX(whole, -top - 1);
        }
        if (in_pairs) EACH(i, count / 2) out[i] = (uint32_t)rounded[2 * i] << 4 | (rounded[2 * i + 1] & 15);
        else EACH(i, count) out[i] = rounded[i];
    }
    return 1;
}

enum { SIDE = 32, HALF = SIDE * SIDE / 2, SHUFFLES = 5 };

/* Interleaving a square's halves log2(SIDE) times transposes it. */
#define TRANSPOSE_SQUARE(name, Element) \
    INLINE void name(const Job *job, Py_ssize_t row, Py_ssize_t column) { \
        Element squares[2][SIDE * SIDE] __attribute__((aligned(64))); \
        EACH(i, SIDE) memcpy(&squares[0][i * SIDE], at(&job->source, row + i, column), SIDE * sizeof(Element)); \
        UNROLLED(turn, SHUFFLES) EACH(i, HALF) { \
            squares[!(turn & 1)][2 * i] = squares[turn & 1][i]; \
            squares[!(turn & 1)][2 * i + 1] = squares[turn & 1][HALF + i]; \
        } \
        EACH(i, SIDE) memcpy(at(&job->out, column + i, row), &squares[1][i * SIDE], SIDE * sizeof(Element)); \
    }
TRANSPOSE_SQUARE(transpose_1, uint8_t)
TRANSPOSE_SQUARE(transpose_2, uint16_t)
TRANSPOSE_SQUARE(transpose_4, uint32_t)

/* The last square of a row or a column overlaps the one before. */
INLINE int transpose(const Job *job) {
    Py_ssize_t rows = job->source.rows, columns = job->source.columns, size = job->source.size;
    if (rows < SIDE || columns < SIDE || (size != 1 && size != 2 && size != 4)) return 0;
    for (Py_ssize_t top = 0; top < rows; top += SIDE) for (Py_ssize_t first = 0; first < columns; first += SIDE) {
        Py_ssize_t row = Py_MIN(top, rows - SIDE), column = Py_MIN(first, columns - SIDE);
        EACH(i, SIDE) { /* the processor does not foresee so many streams, and never faults on a prefetch */
            __builtin_prefetch(at(&job->source, row + i, column + 2 * SIDE));
            __builtin_prefetch(at(&job->out, column + SIDE + i, row + SIDE - 1), 1);
        }
        if (size == 1) transpose_1(job, row, column);
        if (size == 2) transpose_2(job, row, column);
        if (size == 4) transpose_4(job, row, column);
    }
    return 1;
}

/* Whether no element has `bits` under `mask`. The least difference is 0 only if one has. */
#define LACKS(name, Element, Value) \
    INLINE int name(const Job *job) { \
        const Element *values = (const Element *)job->source.data; \
        Value mask = job->mask, bits = job->bits, nearest = 1; \
        EACH(i, job->source.columns) { \
            Value difference = (values[i] & mask) ^ bits; \
            nearest = difference < nearest ? difference : nearest; \
        } \
        return nearest; \
    }
LACKS(lacks_1, uint8_t, uint8_t)
LACKS(lacks_2, u16, uint16_t)
LACKS(lacks_4, u32, uint32_t)

/* One copy of the loops for each width of vector */

INLINE int run(const Job *job, int width) {
    if (job->loop == PEAKS) return job->source.size == 2 ? peaks_2(job) : peaks_4(job);
    if (job->loop == ENCODE) return encode(job);
    if (job->loop == DECODE) return decode(job);
    if (job->loop == ADD_PRODUCT) return add_product(job, width);
    if (job->loop == LACKS && job->source.size == 1) return lacks_1(job);
    if (job->loop == LACKS) return job->source.size == 2 ? lacks_2(job) : lacks_4(job);
    return job->loop == STEPS ? steps(job) : transpose(job);
}

__attribute__((target("avx512bw,avx512vl,avx512dq,fma")))
static int avx512(const Job *job) { return run(job, WIDE); }
__attribute__((target("avx2,fma")))
static int avx2(const Job *job) { return run(job, NARROW); }

/* The module. Each function gives False where it cannot make `out`, which then means nothing. */

static int has_avx512, uses_avx512;

/* The caller holds the array throughout, so its memory outlives the view. */
static int as_matrix(PyObject *array, void *matrix) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES)) return 0;
    int has_rows = view.ndim == 2 && (view.shape[1] < 2 || view.strides[1] == view.itemsize);
    if (has_rows) *(Matrix *)matrix = (Matrix){view.buf, view.shape[0], view.shape[1], view.strides[0], view.itemsize};
    else PyErr_SetString(PyExc_ValueError, "this is no matrix whose rows lie together");
    PyBuffer_Release(&view);
    return has_rows;
}

static int is(const Matrix *matrix, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t size) {
    return matrix->rows == rows && matrix->columns == columns && matrix->size == size;
}

static const int sizes[] = {[FLOAT32] = 4, [BFLOAT16] = 2, [FLOAT16] = 2, [FLOAT8] = 1};

static int keeps_shape(const Job *job) {
    return job->from <= FLOAT8 && job->to < FLOAT8 && job->source.size == sizes[job->from] &&
           is(&job->out, job->source.rows, job->source.columns, sizes[job->to]);
}

static int has_one_for_each_group(const Job *job, const Matrix *of_groups, const Matrix *values, Py_ssize_t size) {
    if (job->height < 1 || job->width < 1 || job->top < 0 || job->lead < 0) return 0;
    Py_ssize_t rows = (job->top + values->rows + job->height - 1) / job->height;
    return is(of_groups, rows, (job->lead + values->columns + job->width - 1) / job->width, size);
}

static int codes_fit(const Job *job, const Matrix *codes, const Matrix *values, enum Kind kind) {
    return job->code <= E2M1_TIES_AWAY && kind < FLOAT8 && codes->size == 1 &&
           is(values, codes->rows, codes->columns << is_nibble(job->code), sizes[kind]) &&
           has_one_for_each_group(job, &job->factors, values, 4);
}

static PyObject *finish(const Job *job, int arrays_fit) {
    if (!arrays_fit) return PyErr_Format(PyExc_ValueError, "the arrays do not fit each other");
    PyThreadState *thread = PyEval_SaveThread();
    int made = uses_avx512 ? avx512(job) : avx2(job);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(made);
}

static PyObject *call_peaks(PyObject *module, PyObject *args) {
    Job job = {PEAKS};
    if (!PyArg_ParseTuple(args, "O&O&(nn)", as_matrix, &job.source, as_matrix, &job.out, &job.height, &job.width)) {
        return NULL;
    }
    Py_ssize_t size = job.source.size;
    return finish(&job, (size == 2 || size == 4) && has_one_for_each_group(&job, &job.out, &job.source, size));
}

static PyObject *call_encode(PyObject *module, PyObject *args) {
    Job job = {ENCODE};
    Matrix sums;
    PyObject *multipliers;
    if (!PyArg_ParseTuple(args, "O&IO&IO&O(nn)IO&", as_matrix, &job.source, &job.from, as_matrix, &job.out, &job.code,
                          as_matrix, &job.factors, &multipliers, &job.height, &job.width, &job.to, as_matrix, &sums)) {
        return NULL;
    }
    if (multipliers != Py_None && !as_matrix(multipliers, &job.multipliers)) return NULL;
    job.sums = (double *)sums.data;
    int fit = codes_fit(&job, &job.out, &job.source, job.from) && is(&sums, 1, 2, 8);
    return finish(&job, fit && (!job.multipliers.data || is(&job.multipliers, job.factors.rows, job.factors.columns, 4)));
}

static PyObject *call_decode(PyObject *module, PyObject *args) {
    Job job = {DECODE};
    if (!PyArg_ParseTuple(args, "O&IO&IO&(nn)(nn)", as_matrix, &job.source, &job.code, as_matrix, &job.out, &job.to,
                          as_matrix, &job.factors, &job.height, &job.width, &job.top, &job.lead)) return NULL;
    return finish(&job, codes_fit(&job, &job.source, &job.out, job.to));
}

static PyObject *call_add_product(PyObject *module, PyObject *args) {
    Job job = {ADD_PRODUCT};
    if (!PyArg_ParseTuple(args, "O&IO&IO&O&", as_matrix, &job.source, &job.from, as_matrix, &job.out, &job.to,
                          as_matrix, &job.left, as_matrix, &job.right)) return NULL;
    Py_ssize_t rank = job.right.rows;
    int fit = keeps_shape(&job) && is(&job.left, job.out.rows, rank, 8) && is(&job.right, rank, job.out.columns, 8);
    if (!(job.panels = aligned_alloc(64, rank * RUN * sizeof(double)))) return PyErr_NoMemory();
    memset(job.panels, 0, rank * RUN * sizeof(double));
    PyObject *made = finish(&job, fit);
    free(job.panels);
    return made;
}

static PyObject *call_steps(PyObject *module, PyObject *args) {
    Job job = {STEPS};
    if (!PyArg_ParseTuple(args, "O&O&O&", as_matrix, &job.source, as_matrix, &job.out, as_matrix, &job.factors)) {
        return NULL;
    }
    Py_ssize_t rows = job.out.rows, bytes = job.out.columns;
    int fit = is(&job.source, rows, bytes, 2) || is(&job.source, rows, 2 * bytes, 2);
    return finish(&job, fit && job.out.size == 1 && is(&job.factors, rows, 1, 4));
}

static PyObject *call_transpose(PyObject *module, PyObject *args) {
    Job job = {TRANSPOSE};
    if (!PyArg_ParseTuple(args, "O&O&", as_matrix, &job.source, as_matrix, &job.out)) return NULL;
    return finish(&job, is(&job.out, job.source.columns, job.source.rows, job.source.size));
}

/* A short run keeps the GIL, which takes longer to get back than the run takes to read. */
static PyObject *call_lacks(PyObject *module, PyObject *args) {
    Job job = {LACKS};
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "y*nII", &view, &job.source.size, &job.mask, &job.bits)) return NULL;
    Py_ssize_t size = job.source.size;
    int fit = size == 1 || size == 2 || size == 4;
    job.source.data = view.buf;
    job.source.columns = fit ? view.len / size : 0;
    int is_short = fit && view.len < 1 << 18;
    PyObject *made = is_short ? PyBool_FromLong(uses_avx512 ? avx512(&job) : avx2(&job)) : finish(&job, fit);
    PyBuffer_Release(&view);
    return made;
}

static PyObject *allow_avx512(PyObject *module, PyObject *allowed) {
    uses_avx512 = has_avx512 && allowed == Py_True;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"peaks", call_peaks, METH_VARARGS},
    {"encode", call_encode, METH_VARARGS},
    {"decode", call_decode, METH_VARARGS},
    {"add_product", call_add_product, METH_VARARGS},
    {"steps", call_steps, METH_VARARGS},
    {"transpose", call_transpose, METH_VARARGS},
    {"lacks", call_lacks, METH_VARARGS},
    {"allow_avx512", allow_avx512, METH_O},
    {NULL},
};

PyMODINIT_FUNC PyInit__loops(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_loops", NULL, -1, functions};
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
        return PyErr_Format(PyExc_ImportError, "this processor lacks AVX2");
    }
    uses_avx512 = has_avx512 = __builtin_cpu_supports("avx512bw");
    return PyModule_Create(&module);
}
