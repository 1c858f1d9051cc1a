"""A persistent softmax. Its host code warms the kernel up, and sizes the grid by the registers that it got."""

import torch
import triton
import triton.language as tl

import kernel_lens as kl


@triton.jit
def softmax_rows(out, x, row_stride, rows, width, BLOCK: tl.constexpr, num_stages: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=num_stages):
        values = tl.load(x + row * row_stride + columns, mask=columns < width, other=-float("inf"))
        weights = tl.exp(values - tl.max(values, 0))
        tl.store(out + row * row_stride + columns, weights / tl.sum(weights, 0), mask=columns < width)


class Softmax(torch.nn.Module):
    def forward(self, x):
        rows, width = x.shape
        out, block, warps, stages = torch.empty_like(x), triton.next_power_of_2(width), 8, 2
        arguments = (out, x, x.stride(0), rows, width)
        kernel = softmax_rows.warmup(*arguments, BLOCK=block, num_stages=stages, num_warps=warps, grid=(1,))
        kernel._init_handles()
        card = triton.runtime.driver.active.utils.get_device_properties(x.device.index)
        by_registers = card["max_num_regs"] // (kernel.n_regs * card["warpSize"] * warps)
        resident = min(by_registers, card["max_shared_mem"] // max(kernel.metadata.shared, 1))
        kernel[min(card["multiprocessor_count"] * resident, rows), 1, 1](*arguments, block, stages)
        return out


def main():
    device, backend = ("cuda", "onnx") if torch.cuda.is_available() else ("cpu", "reference")
    axes = {0: torch.export.Dim("rows", min=1, max=2048), 1: torch.export.Dim("width", min=129, max=1024)}
    compiled = kl.compile(Softmax(), torch.randn(23, 781, device=device), "softmax", [backend], dynamic_shapes=(axes,))
    for shape in [(23, 781), (5, 200), (1, 1024)]:
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(compiled(x), x.softmax(1))
        print(f"{shape}: matches torch.softmax on {backend}")


if __name__ == "__main__":
    main()
