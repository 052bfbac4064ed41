"""Where AMD's matrix instructions keep each element, as lane arithmetic.

It uses no record's layout, and equals the tables of AMD's Matrix Instruction Calculator 1.3.2,
which has no gfx950. Each function gives an element's lanes, and its number in a lane.
"""

import re


def _mfma_input(side, depth, bits, row, k):
    """The wave's groups of `side` lanes share k out in equal runs."""
    run = depth * side // 64
    return [row + side * (k // run)], k % run


def _mfma_sum(side, bits, row, column):
    """Bands of four rows, or of one in float64, go round the groups of lanes."""
    height, groups = 1 if bits == 64 else 4, 64 // side
    band = row // height
    return [column + side * (band % groups)], row % height + height * (band // groups)


def _rdna3_input(side, depth, bits, row, k):
    return [row, row + 16], k


def _rdna3_sum(side, bits, row, column):
    return [column + 16 * (row % 2)], row // 2


def _rdna4_input(side, depth, bits, row, k):
    """The wave's halves take turns along k, 64 bits at a time if a row has so many for each."""
    run = min(64 // bits, depth // 2)
    return [row + 16 * (k // run % 2)], k % run + run * (k // run // 2)


def _rdna4_sum(side, bits, row, column):
    return [column + 16 * (row // 8)], row % 8


GENERATIONS = {
    "gfx9": (64, _mfma_input, _mfma_sum),
    "gfx11": (32, _rdna3_input, _rdna3_sum),
    "gfx12": (32, _rdna4_input, _rdna4_sum),
}


def layouts(chip, intrinsic):
    """`A[m][k]`, `B[k][n]` and `D[m][n]`, each as a list of [lane, register, lowest bit]."""
    lanes, of_input, of_sum = GENERATIONS[chip[:-2]]
    sum_bits, m, n, k, bits = map(int, re.findall(r"\d+", intrinsic)[:5])

    def table(shape, bits, place):
        rows = [[place(i, j) for j in range(shape[1])] for i in range(shape[0])]
        return [
            [[[lane, *divmod(number * bits, 32)] for lane in held] for held, number in row]
            for row in rows
        ]

    return {
        **{"m": m, "n": n, "k": k, "lanes": lanes},
        "A": table((m, k), bits, lambda i, j: of_input(m, k, bits, i, j)),
        "B": table((k, n), bits, lambda i, j: of_input(n, k, bits, j, i)),
        "D": table((m, n), sum_bits, lambda i, j: of_sum(n, sum_bits, i, j)),
    }
