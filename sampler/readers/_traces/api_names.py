"""The common CUDA functions by CUPTI callback id, which is all that nvprof stores of a call.

NVIDIA never reuses or renumbers these ids.
"""

from __future__ import annotations

_RUNTIME = """
    3=cudaGetDeviceCount 4=cudaGetDeviceProperties 8=cudaConfigureCall 9=cudaSetupArgument
    10=cudaGetLastError 11=cudaPeekAtLastError 13=cudaLaunch 15=cudaFuncGetAttributes
    16=cudaSetDevice 17=cudaGetDevice 20=cudaMalloc 21=cudaMallocPitch 22=cudaFree
    25=cudaMallocHost 26=cudaFreeHost 27=cudaHostAlloc 30=cudaMemGetInfo 31=cudaMemcpy
    32=cudaMemcpy2D 39=cudaMemcpyToSymbol 40=cudaMemcpyFromSymbol 41=cudaMemcpyAsync
    44=cudaMemcpy2DAsync 47=cudaMemcpyToSymbolAsync 48=cudaMemcpyFromSymbolAsync 49=cudaMemset
    51=cudaMemsetAsync 126=cudaThreadSynchronize 129=cudaStreamCreate 130=cudaStreamDestroy
    131=cudaStreamSynchronize 132=cudaStreamQuery 133=cudaEventCreate
    134=cudaEventCreateWithFlags 135=cudaEventRecord 136=cudaEventDestroy
    137=cudaEventSynchronize 138=cudaEventQuery 139=cudaEventElapsedTime 144=cudaMemcpy3D
    145=cudaMemcpy3DAsync 147=cudaStreamWaitEvent 152=cudaHostRegister 160=cudaMemcpyPeer
    161=cudaMemcpyPeerAsync 164=cudaDeviceReset 165=cudaDeviceSynchronize
    198=cudaStreamCreateWithFlags 200=cudaDeviceGetAttribute 201=cudaStreamDestroy
    206=cudaMallocManaged 211=cudaLaunchKernel 252=cudaMemPrefetchAsync
    269=cudaLaunchCooperativeKernel 311=cudaGraphLaunch 440=cudaGetDeviceProperties
    449=cudaMemPrefetchAsync 486=cudaEventElapsedTime
"""
_DRIVER = """
    1=cuInit 2=cuDriverGetVersion 3=cuDeviceGet 4=cuDeviceGetCount 5=cuDeviceGetName
    9=cuDeviceGetAttribute 17=cuCtxSynchronize 19=cuModuleLoadData 20=cuModuleLoadDataEx
    23=cuModuleGetFunction 38=cuMemFreeHost 39=cuMemHostAlloc 118=cuEventCreate
    119=cuEventRecord 121=cuEventSynchronize 124=cuStreamCreate 126=cuStreamSynchronize
    216=cuMemsetD8Async 220=cuMemsetD32Async 243=cuMemAlloc_v2 245=cuMemFree_v2
    259=cuDeviceTotalMem_v2 276=cuMemcpyHtoD_v2 277=cuMemcpyHtoDAsync_v2 278=cuMemcpyDtoH_v2
    279=cuMemcpyDtoHAsync_v2 280=cuMemcpyDtoD_v2 281=cuMemcpyDtoDAsync_v2 294=cuMemAllocHost_v2
    295=cuStreamWaitEvent 303=cuCtxSetCurrent 304=cuCtxGetCurrent 307=cuLaunchKernel
    371=cuMemAllocManaged 386=cuDevicePrimaryCtxRetain 514=cuGraphLaunch
"""
_NAMES = {
    api: dict(entry.split("=") for entry in table.split())
    for api, table in (("runtime", _RUNTIME), ("driver", _DRIVER))
}


def api_name(api: str, callback_id: int) -> str:
    """`api` is "runtime" or "driver"."""
    return _NAMES[api].get(str(callback_id), f"{api} API call {callback_id}")
