#pragma once
#include <cstdlib>
inline int Tune(const char* name, int fallback) { const char* v = getenv(name); return v ? atoi(v) : fallback; }
