// Elementwise functions in terms of a device's own, so it is included after those. A device may
// overload them for float.
#pragma once

namespace edgefuse {

template <class Real>
EF_METHOD Real ef_sigmoid(Real x) {
  return 1 / (1 + ef_exp(-x));
}

template <class Real>
EF_METHOD Real ef_rsqrt(Real x) {
  return 1 / ef_sqrt(x);
}

template <class Real>
EF_METHOD Real ef_softplus(Real x) {
  return ef_maximum(x, Real(0)) + ef_log1p(ef_exp(-ef_abs(x)));
}

}  // namespace edgefuse
