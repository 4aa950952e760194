#pragma once
#include <cstdlib>
inline int Tune(const char* name, int fallback) { const char* v = getenv(name); return v ? atoi(v) : fallback; }
#ifdef FB_TRACE
__device__ uint32_t trace[132][17][16];
#define STAMP(n) do { uint32_t t_; asm volatile("mov.u32 %0, %%clock;" : "=r"(t_)::"memory"); if (warp == 0 && i < 16) shared.stamps[i][n] = t_; } while (0)
#else
#define STAMP(n)
#endif
