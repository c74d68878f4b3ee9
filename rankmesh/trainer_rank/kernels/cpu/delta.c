// The gated delta rule, token by token: S *= exp(g); S += outer(k, beta * (v - k @ S)); out = q @ S.
//
// The columns of a state do not touch each other, so it is run in strips of TILE_WIDTH, which stay in the first cache.
#include <xmmintrin.h>

#include "tile.h"

enum { SPAN = 16, FLUSH_DENORMALS = 0x8040 };  // a state is kept for the backward pass every SPAN tokens
#define CELL(strip) AT((strip) + row * TILE_WIDTH + v * LANES)

typedef struct {
    long sequences, key_heads, heads, key_size, value_size;  // the sizes are multiples of LANES and of TILE_WIDTH
    const int64_t *edges, *spans;                            // for each sequence and one more: its first token and span
    const float *q, *k, *v, *g, *beta;                       // [tokens, key_heads or heads, ...]
    float *kept;    // [spans, heads, strips, key_size, TILE_WIDTH], or null without a backward pass
    float *states;  // [sequences, heads, key_size, value_size]: from initial to final, or their gradients in reverse
    float *out;     // as v; in the backward pass, its gradient
    float *dq, *dk, *dv, *dg, *dbeta;  // zeros
} Delta;

typedef struct {
    long sequence, key_head, head, column;
} Strip;

typedef struct {
    long key, value, rate;  // where a token's numbers are
} Token;

INLINE Token token_at(const Delta *d, Strip s, long token) {
    long rate = token * d->heads + s.head;
    return (Token){(token * d->key_heads + s.key_head) * d->key_size, rate * d->value_size + s.column, rate};
}

static float *kept_state(const Delta *d, Strip s, long span) {
    return d->kept + (((d->spans[s.sequence] + span) * d->heads + s.head) * d->value_size + s.column) * d->key_size;
}

static void move_state(const Delta *d, Strip s, float *strip, int outwards) {
    float *whole = d->states + (s.sequence * d->heads + s.head) * d->key_size * d->value_size + s.column;
    for (long row = 0; row < d->key_size; row++, whole += d->value_size, strip += TILE_WIDTH)
        memcpy(outwards ? whole : strip, outwards ? strip : whole, 4 * TILE_WIDTH);
}

// From the state `before` a token to that `after` it, which may be the same memory. `error` is v - k @ S.
INLINE void advance(const Delta *d, Token t, const float *before, float *after, float *error, float *out) {
    const float decay = expf(d->g[t.rate]), *q = d->q + t.key, *k = d->k + t.key;
    vec known[TILE_VECTORS] = {0}, change[TILE_VECTORS], read[TILE_VECTORS] = {0};
    for (long row = 0, size = d->key_size; row < size; row++) EACH_VECTOR known[v] += k[row] * CELL(before);
    EACH_VECTOR
        change[v] = (AT(error + v * LANES) = AT(d->v + t.value + v * LANES) - decay * known[v]) * d->beta[t.rate];
    for (long row = 0, size = d->key_size; row < size; row++) {
        const float query = q[row], key = k[row];
        EACH_VECTOR read[v] += query * (CELL(after) = decay * CELL(before) + key * change[v]);
    }
    if (out) EACH_VECTOR AT(out + v * LANES) = read[v];
}

static void forward(const Delta *d, Strip s) {
    float state[d->key_size * TILE_WIDTH] ALIGNED, error[TILE_WIDTH];
    move_state(d, s, state, 0);
    for (long first = d->edges[s.sequence], token = first; token < d->edges[s.sequence + 1]; token++) {
        if (d->kept && (token - first) % SPAN == 0)
            memcpy(kept_state(d, s, (token - first) / SPAN), state, sizeof state);
        Token t = token_at(d, s, token);
        advance(d, t, state, state, error, d->out + t.value);
    }
    move_state(d, s, state, 1);
}

// Adds the total of each vector of `parts` to `to`.
static void add_totals(const float *parts, long count, float *to) {
    float turned[LANES * LANES] ALIGNED;
    for (long row = 0; row < count; row += LANES) {
        transpose_square(parts + row * LANES, LANES, turned, LANES);
        vec sum = {0};
        UNROLLED for (int lane = 0; lane < LANES; lane++) sum += AT(turned + lane * LANES);
        AT(to + row) += sum;
    }
}

// Takes `dstate` from after a token to before it.
static void retreat(const Delta *d, Token t, const float *before, const float *after, const float *error,
                    float *dstate) {
    const long size = d->key_size;
    const float decay = expf(d->g[t.rate]), beta = d->beta[t.rate], *q = d->q + t.key, *k = d->k + t.key;
    float dq[size * LANES] ALIGNED, dk[size * LANES] ALIGNED;
    vec grad[TILE_VECTORS], change[TILE_VECTORS], dchange[TILE_VECTORS] = {0}, dg[TILE_VECTORS] = {0}, dbeta = {0};
    EACH_VECTOR grad[v] = AT(d->out + t.value + v * LANES), change[v] = beta * AT(error + v * LANES);
    for (long row = 0; row < size; row++) {
        const float query = q[row], key = k[row];
        vec for_q = {0}, for_k = {0};
        EACH_VECTOR {
            vec cell = CELL(dstate) += query * grad[v];
            dchange[v] += key * cell, for_k += cell * change[v], for_q += CELL(after) * grad[v];
        }
        AT(dq + row * LANES) = for_q, AT(dk + row * LANES) = for_k;
    }
    EACH_VECTOR {
        dbeta += dchange[v] * AT(error + v * LANES);
        AT(d->dv + t.value + v * LANES) = dchange[v] *= beta;
    }
    for (long row = 0; row < size; row++) {
        const float key = k[row];
        vec for_k = {0};
        EACH_VECTOR {
            vec old = CELL(before), cell = CELL(dstate) = decay * (CELL(dstate) - key * dchange[v]);
            for_k += old * dchange[v], dg[v] += cell * old;
        }
        AT(dk + row * LANES) -= decay * for_k;
    }
    add_totals(dq, size, d->dq + t.key), add_totals(dk, size, d->dk + t.key);
    EACH_VECTOR if (v) dg[0] += dg[v];
    d->dbeta[t.rate] += total(dbeta), d->dg[t.rate] += total(dg[0]);
}

static void backward(const Delta *d, Strip s) {
    const long area = d->key_size * TILE_WIDTH, first = d->edges[s.sequence], length = d->edges[s.sequence + 1] - first;
    float dstate[area] ALIGNED, states[SPAN + 1][area] ALIGNED, errors[SPAN][TILE_WIDTH] ALIGNED;
    move_state(d, s, dstate, 0);
    for (long span = pieces(length, SPAN) - 1; span >= 0; span--) {
        const long start = first + span * SPAN, count = least(length - span * SPAN, SPAN);
        memcpy(states[0], kept_state(d, s, span), sizeof dstate);
        for (long i = 0; i < count; i++) advance(d, token_at(d, s, start + i), states[i], states[i + 1], errors[i], 0);
        for (long i = count - 1; i >= 0; i--)
            retreat(d, token_at(d, s, start + i), states[i], states[i + 1], errors[i], dstate);
    }
    move_state(d, s, dstate, 1);
}

// A task has all strips that add to one key head's gradients. One that only decays would turn denormal, and slow.
void gated_delta(const Delta *d, long is_backward, long threads) {
    const long ratio = d->heads / d->key_heads;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (d->edges[d->sequences] > SPAN)
    for (long task = 0; task < d->sequences * d->key_heads; task++) {
        const unsigned mode = _mm_getcsr();
        const long key_head = task % d->key_heads;
        _mm_setcsr(mode | FLUSH_DENORMALS);
        for (long head = key_head * ratio; head < (key_head + 1) * ratio; head++)
            for (long column = 0; column < d->value_size; column += TILE_WIDTH)
                (is_backward ? backward : forward)(d, (Strip){task / d->key_heads, key_head, head, column});
        _mm_setcsr(mode);
    }
}
