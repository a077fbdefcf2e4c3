#pragma once

#include <cmath>

#include "device/host_device.h"

// What the optimizers do with one parameter, on the CPU and on the GPU.
namespace stepwell {

struct SgdStep {
  float scale;  // of the gradient
  float lr;
  float weight_decay;
  float momentum;
  bool nesterov;

  STEPWELL_HOST_DEVICE void apply(float& weight, float gradient, float& velocity) const {
    const float slope = gradient * scale + weight_decay * weight;
    velocity = momentum * velocity + slope;
    weight -= lr * (nesterov ? slope + momentum * velocity : velocity);
  }
};

struct AdamwStep {
  float scale;  // of the gradient
  float decay;  // what the weights are multiplied by
  float rate1;  // 1 - beta1
  float beta2;
  float rate2;  // 1 - beta2
  float step_size;
  float root_correction;  // 1 / sqrt(1 - beta2^t)
  float eps;

  STEPWELL_HOST_DEVICE void apply(float& weight, float gradient, float& mean, float& square) const {
    const float slope = gradient * scale;
    mean += rate1 * (slope - mean);
    square = beta2 * square + rate2 * slope * slope;
    const float spread = sqrtf(square) * root_correction + eps;
    weight = weight * decay - step_size * (mean / spread);
  }
};

}  // namespace stepwell
