"""A slow solution of rms_norm.py, in which one thread normalizes each row."""

from torch import nn
from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void rms_norm_kernel(const float* x, const float* weight, float* y, int columns) {
    size_t start = size_t(blockIdx.x * blockDim.x + threadIdx.x) * columns;
    float squares = 0;
    for (int i = 0; i < columns; ++i) squares += x[start + i] * x[start + i];
    float scale = rsqrtf(squares / columns + 1e-6f);
    for (int i = 0; i < columns; ++i) y[start + i] = x[start + i] * scale * weight[i];
}

torch::Tensor run(torch::Tensor x, torch::Tensor weight) {
    auto y = torch::empty_like(x);
    rms_norm_kernel<<<x.size(0) / 64, 64>>>(
        x.data_ptr<float>(), weight.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
    return y;
}
"""
module = load_inline("rms_norm", "torch::Tensor run(torch::Tensor, torch::Tensor);", SOURCE, functions="run")


class ModelNew(nn.Module):
    def forward(self, x, weight):
        return module.run(x, weight)
