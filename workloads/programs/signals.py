"""Signal processing."""

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view as windows

from tensorize.workloads.programs.program import expression, tensor_ir


@expression("out[t] += taps[k] * audio[t+254-k]", t=480000, k=255)
def fir(taps: ndarray, audio: ndarray) -> ndarray:
    return np.convolve(audio, taps, "valid")


@expression("out[t] += taps[k] * audio[3*t+k]", t=160000, k=96)
def decimate(taps: ndarray, audio: ndarray) -> ndarray:
    return np.einsum("tk,k->t", windows(audio, len(taps))[::3], taps)


@expression("out[t] += phases[t%2,k] * audio[t//2+k]", t=480000, k=32)
def upsample(phases: ndarray, audio: ndarray) -> ndarray:
    return np.stack([np.correlate(audio, taps, "valid") for taps in phases], 1).ravel()


@expression("out[i,j] += taps[k] * sensors[i+k,j]", i=2048, j=256, k=64)
def smooth_channels(taps: ndarray, sensors: ndarray) -> ndarray:
    return windows(sensors, len(taps), axis=0) @ taps


@tensor_ir("""
    def beamform(x: T.Buffer((2, 1024, 64)), w: T.Buffer((2, 64, 128)), out: T.Buffer((1024, 128))):
        re, im = T.sblock_alloc_buffer((1024, 128)), T.sblock_alloc_buffer((1024, 128))
        for t, b in T.grid(1024, 128):
            re[t, b] = T.float32(0)
            im[t, b] = T.float32(0)
            for a in range(64):
                re[t, b] += x[0, t, a] * w[0, a, b] - x[1, t, a] * w[1, a, b]
                im[t, b] += x[0, t, a] * w[1, a, b] + x[1, t, a] * w[0, a, b]
            out[t, b] = re[t, b] * re[t, b] + im[t, b] * im[t, b]
""")
def beamformer(x: ndarray, w: ndarray) -> ndarray:
    beams = (x[0] + 1j * x[1]) @ (w[0] + 1j * w[1])
    return beams.real**2 + beams.imag**2


@tensor_ir("""
    def echo_state(drive: T.Buffer((256, 128)), w: T.Buffer((128, 128)), out: T.Buffer((256, 128))):
        for j in range(128):
            out[0, j] = drive[0, j]
        for t in range(1, 256):
            for j in range(128):
                out[t, j] = drive[t, j]
            for k, j in T.grid(128, 128):
                out[t, j] += T.float32(0.1) * out[t - 1, k] * w[k, j]
""")
def state_space(drive: ndarray, w: ndarray) -> ndarray:
    states = drive.copy()
    for t in range(1, len(states)):
        states[t] += 0.1 * states[t - 1] @ w
    return states
