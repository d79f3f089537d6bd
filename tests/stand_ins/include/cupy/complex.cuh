#include <complex>

using std::complex;
