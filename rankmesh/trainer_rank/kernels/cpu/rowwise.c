// Norms, the gated activation and rotary embeddings, each in one pass over memory. All arrays are contiguous.
#include "tile.h"

enum { WORTH_A_THREAD = 1 << 15 };
#define FOR_EACH_ROW                                                                 \
    _Pragma("omp parallel for num_threads(threads) if (rows * width > WORTH_A_THREAD)") \
    for (long row = 0; row < rows; row++)
#define ALONG(width) \
    for (long column = 0, at = row * (width), left = (width); left > 0; column += LANES, at += LANES, left -= LANES)

// `factors` gets 1 over each row's root mean square.
void norm_forward(long rows, long width, const float *x, const float *weight, const float *eps, float *out,
                  float *factors, long threads) {
    FOR_EACH_ROW {
        vec squares = {0};
        ALONG(width) squares += load(x + at, left) * load(x + at, left);
        float factor = factors[row] = 1 / sqrtf(total(squares) / width + *eps);
        ALONG(width) store(out + at, load(x + at, left) * factor * load(weight + column, left), left);
    }
}

void norm_backward(long rows, long width, const float *x, const float *weight, const float *factors, const float *grad,
                   float *dx, long threads) {
    FOR_EACH_ROW {
        vec products = {0};
        ALONG(width) products += load(grad + at, left) * load(weight + column, left) * load(x + at, left);
        float factor = factors[row], mean = total(products) * factor * factor / width;
        ALONG(width)
            store(dx + at, (load(grad + at, left) * load(weight + column, left) - load(x + at, left) * mean) * factor,
                  left);
    }
}

INLINE vec sigmoid(vec x) {
    vec small = exp_of_negative(choose(x < 0, x, -x));
    return choose(x < 0, small, all(1)) / (1 + small);
}

void gated_forward(long rows, long width, const float *gate, const float *up, float *out, long threads) {
    FOR_EACH_ROW ALONG(width) {
        vec g = load(gate + at, left);
        store(out + at, g * sigmoid(g) * load(up + at, left), left);
    }
}

void gated_backward(long rows, long width, const float *gate, const float *up, const float *grad, float *dgate,
                    float *dup, long threads) {
    FOR_EACH_ROW ALONG(width) {
        vec g = load(gate + at, left), open = sigmoid(g), passed = load(grad + at, left) * open;
        store(dgate + at, passed * load(up + at, left) * (1 + g * (1 - open)), left);
        store(dup + at, passed * g, left);
    }
}

// A row holds a token's heads. The first `turned` features of each are turned, or turned back if `sign` is -1.
void rotate(long rows, long width, long size, long turned, long sign, const float *x, const float *cosines,
            const float *sines, float *out, long threads) {
    const long half = turned / 2;
    FOR_EACH_ROW for (long head = row * width; head < (row + 1) * width; head += size) {
        for (long d = 0, left = half; left > 0; d += LANES, left -= LANES) {
            vec cosine = load(cosines + row * turned + d, left);
            vec sine = load(sines + row * turned + half + d, left) * (float)sign;
            vec a = load(x + head + d, left), b = load(x + head + half + d, left);
            store(out + head + d, a * cosine - b * sine, left);
            store(out + head + half + d, b * cosine + a * sine, left);
        }
        if (size > turned) memcpy(out + head + turned, x + head + turned, 4 * (size - turned));
    }
}
