from splitserve.cores import Cores
from splitserve.kernels.cpu.backend import CpuKernels


def cpu(threads):
    return CpuKernels(Cores(range(threads)))
