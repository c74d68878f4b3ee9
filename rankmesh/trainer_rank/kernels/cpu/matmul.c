// Matrix products of any strides. Each sum is added up in one order, whatever the threads.
#include "tile.h"

// A panel of `b` stays in a core's second cache while all rows of `a` pass it. For few rows, reading `b` is the whole
// cost, so their panels are shallow and wide, and follow its rows.
enum { PANEL_VALUES = 768 * 192, DEEPEST_PANEL = 768, FEW_ROWS = 48, SHALLOW_PANEL = 32, WORTH_A_THREAD = 1 << 19 };

__attribute__((noinline)) static void place_ragged(const float *sums, long rows, long columns, float *c, long c_row,
                                                   int adds) {
    for (long row = 0; row < rows; row++, sums += TILE_WIDTH, c += c_row)
        for (long column = 0; column < columns; column++) c[column] = adds ? c[column] + sums[column] : sums[column];
}

INLINE void tile(int rows, int vectors, long columns, long depth, const float *a, long a_row, long a_step,
                 const float *b, long b_step, float *c, long c_row, int adds) {
    vec sums[TILE_ROWS][TILE_VECTORS] = {0};
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) __builtin_prefetch(c + row * c_row + v * LANES, 1);
    for (long step = 0; step < depth; step++, a += a_step, b += b_step) {
        __builtin_prefetch(a + (TILE_ROWS + (step & 7)) * a_row, 0, 2);  // for the next tile
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] += a[row * a_row] * AT(b + v * LANES);
    }
    float ragged[TILE_ROWS][TILE_WIDTH];
    int is_ragged = columns < vectors * LANES;
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *to = c + row * c_row + v * LANES;
            if (is_ragged) AT(ragged[row] + v * LANES) = sums[row][v];
            else if (adds) AT(to) += sums[row][v];
            else AT(to) = sums[row][v];
        }
    if (is_ragged) place_ragged(ragged[0], rows, columns, c, c_row, adds);
}

#define TILES(ROWS, VECTORS)                \
    for (; rows - row >= ROWS; row += ROWS) \
        tile(ROWS, VECTORS, width, depth, a + row * a_row, a_row, a_step, b, b_step, c + row * c_row, c_row, adds);
#define STRIP(VECTORS) { TILES(TILE_ROWS, VECTORS) TILES(4, VECTORS) TILES(2, VECTORS) TILES(1, VECTORS) }

void multiply(long rows, long columns, long depth, const float *a, long a_row, long a_step, const float *b, long b_step,
              float *c, long c_row, int adds) {
    for (long width; columns > 0; columns -= width, b += width, c += width) {
        width = least(columns, TILE_WIDTH);
        long vectors = pieces(width, LANES), row = 0;
        if (vectors == TILE_VECTORS) STRIP(TILE_VECTORS)
        else if (vectors == 1) STRIP(1)
        else if (TILE_VECTORS > 2 && vectors == 2) STRIP(2)
        else if (TILE_VECTORS > 3) STRIP(3)
    }
}

// panel[strips, depth, TILE_WIDTH] = b[depth, columns], filled with zeros up to a multiple of LANES.
static void pack(const float *b, long b_step, long b_column, long depth, long columns, float *panel) {
#define PLACE(step, column) (panel + ((column) / TILE_WIDTH * depth + (step)) * TILE_WIDTH + (column) % TILE_WIDTH)
    long packed = 0;
    if (b_column == 1) {
        for (; packed < depth; packed++)
            for (long column = 0; column < columns; column += LANES) {
                __builtin_prefetch(b + (packed + 8) * b_step + column, 0, 2);
                AT(PLACE(packed, column)) = load(b + packed * b_step + column, columns - column);
            }
    } else if (b_step == 1 && columns % LANES == 0) {
        packed = depth - depth % LANES;
        for (long column = 0; column < columns; column += LANES)
            for (long step = 0; step < packed; step += LANES) {
                const float *square = b + column * b_column + step;
                UNROLLED for (int next = LANES; next < 2 * LANES; next++)
                    __builtin_prefetch(square + next * b_column, 0, 2);
                transpose_square(square, b_column, PLACE(step, column), TILE_WIDTH);
            }
    }
    for (; packed < depth; packed++)
        for (long column = 0; column < pieces(columns, LANES) * LANES; column++)
            *PLACE(packed, column) = column < columns ? b[packed * b_step + column * b_column] : 0;
}

typedef struct {
    long rows, columns, depth;
    const float *a;
    long a_row, a_step;
    const float *b;
    long b_step, b_column;
    float *c;
    long c_row, adds;
} Product;

// The rows from `top` to `bottom` of the strips from `left` to `right`. A strip is TILE_WIDTH columns.
static void run(const Product *p, long top, long bottom, long left, long right) {
    float panel[PANEL_VALUES] ALIGNED;
    long deepest = p->rows <= FEW_ROWS && p->b_column == 1 && p->a_row == 1 ? SHALLOW_PANEL : DEEPEST_PANEL;
    deepest = p->depth ? pieces(pieces(p->depth, pieces(p->depth, deepest)), LANES) * LANES : LANES;
    long widest = PANEL_VALUES / deepest / TILE_WIDTH * TILE_WIDTH, end = least(right * TILE_WIDTH, p->columns);
    for (long column = left * TILE_WIDTH; column < end; column += widest)
        for (long start = 0; start == 0 || start < p->depth; start += deepest) {
            long depth = least(p->depth - start, deepest), columns = least(end - column, widest);
            pack(p->b + start * p->b_step + column * p->b_column, p->b_step, p->b_column, depth, columns, panel);
            for (long row = top; row < bottom; row += TILE_ROWS)
                for (long strip = 0; strip < columns; strip += TILE_WIDTH)
                    multiply(least(bottom - row, TILE_ROWS), least(columns - strip, TILE_WIDTH), depth,
                             p->a + row * p->a_row + start * p->a_step, p->a_row, p->a_step, panel + strip * depth,
                             TILE_WIDTH, p->c + row * p->c_row + column + strip, p->c_row, p->adds || start);
        }
}

// One of `parts` equal shares of the result, counted down each strip in turn, so that few strips are packed twice.
static void run_part(const Product *p, long part, long parts) {
    long area = pieces(p->columns, TILE_WIDTH) * p->rows, to = area * (part + 1) / parts;
    for (long from = area * part / parts; from < to;) {
        long strip = from / p->rows, top = from % p->rows, bottom = least(top + to - from, p->rows);
        long strips = bottom - top == p->rows ? (to - from) / p->rows : 1;
        run(p, top, bottom, strip, strip + strips);
        from += strips * (bottom - top);
    }
}

// Independent products.
void products(const Product *first, long count, long threads) {
    long work = 0, parts = count >= 4 * threads ? 1 : threads;
    for (const Product *p = first; p < first + count; p++) work += p->rows * p->columns * p->depth;
    if (work < WORTH_A_THREAD) threads = parts = 1;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < count * parts; task++) run_part(first + task / parts, task % parts, parts);
}
