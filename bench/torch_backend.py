"""Whole PyTorch training steps: `python -m bench.torch_backend`.

A step is zero_grad, forward, loss, backward and AdamW. "fastnn" is the model under
`torch.compile(backend="fastnn")`, with fastnn's optimizer. "fastnn with loss" and Inductor
compile the model and the loss together. "fastnn accelerate" only calls `accelerate`, and keeps
PyTorch's default optimizer, as "torch" does.
"""

from functools import partial

from bench.harness import Variants, run_benchmark

CASES = [
    "ReLU MLP 32, batch 32",
    "tanh policy 64, batch 64",
    "critic 256, batch 256",
    "recommender 128, batch 512",
    "pre-norm GELU 128, batch 128",
    "SwiGLU 256, batch 64",
    "batch-norm MLP 1024, batch 128",
    "rtdl MLP 384, batch 256",
    "rtdl ResNet 192, batch 256",
    "rtdl FT-Transformer 96, batch 128",
    "TabM 128, batch 64",
]
# Too low to fit the one batch, whose gradients would then become denormal.
LEARNING_RATE = 1e-7


def create_variants(mode: str, case: str, dtype: str) -> Variants:
    import torch

    from bench.torch_models import WORKLOADS

    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, dtype))
    torch.compiler.reset()  # or the cases together exceed Dynamo's limit on recompilations
    model, inputs, compute_loss = WORKLOADS[case]()
    create_optimizer = partial(torch.optim.AdamW, fused=mode in ("fused", "inductor"))
    if mode in ("model", "objective", "accelerate"):
        import fastnn.torch

        if mode == "accelerate":
            fastnn.torch.accelerate(model)
        else:
            create_optimizer = fastnn.torch.optim.AdamW
    if mode == "model":
        model = torch.compile(model, backend="fastnn")
    optimizer = create_optimizer(model.parameters(), lr=LEARNING_RATE)

    def compute_objective() -> torch.Tensor:
        return compute_loss(model(*inputs))

    if mode in ("objective", "inductor"):
        backend = "fastnn" if mode == "objective" else "inductor"
        compute_objective = torch.compile(compute_objective, backend=backend, dynamic=False)

    def run_step() -> None:
        optimizer.zero_grad()
        compute_objective().backward()
        optimizer.step()

    return [run_step]


if __name__ == "__main__":
    modes = {
        "fastnn": "model",
        "fastnn with loss": "objective",
        "fastnn accelerate": "accelerate",
        "torch": "stock",
        "torch fused": "fused",
        "Inductor fused": "inductor",
    }
    run_benchmark(
        "PyTorch training steps",
        CASES,
        {library: partial(create_variants, mode) for library, mode in modes.items()},
        ["torch", "rtdl_revisiting_models", "tabm"],
        seconds=0.3,
    )
