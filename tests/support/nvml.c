/* Stands in for NVIDIA's driver library, with two GPUs. GPU n draws (n + 1) * 100 W, and is (n + 1) * 40% busy. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define NOT_SUPPORTED 3

static int lacks(const char *what) { return getenv("FAKE_NVML") && !strcmp(getenv("FAKE_NVML"), what); }

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "550.90.07"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) { *gpu = atol(uuid + 4); return 0; }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) { snprintf(text, size, "GPU-%ld", gpu); return 0; }

int nvmlDeviceGetName(long gpu, char *text, unsigned size) {
    snprintf(text, size, "Model %ld", lacks("one model") ? gpu : 1);
    return 0;
}

int nvmlDeviceGetUtilizationRates(long gpu, unsigned *rates) { rates[0] = 40 * gpu, rates[1] = 0; return 0; }

int nvmlDeviceGetTotalEnergyConsumption(long gpu, unsigned long long *millijoules) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *millijoules = (now.tv_sec * 1e3 + now.tv_nsec / 1e6) * 100 * gpu;
    return lacks("energy") ? NOT_SUPPORTED : 0;
}
