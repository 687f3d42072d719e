"""stable-baselines3's updates: `python -m bench.torch_reinforcement`.

It times `train` on a filled buffer, with the library's default networks, and no environment steps.
"""

from functools import partial

from bench.harness import Variants, run_benchmark

CASES = ["SAC, 10 gradient steps", "PPO, 1 epoch of 512 transitions"]


def create_variants(mode: str, case: str, dtype: str) -> Variants:
    from stable_baselines3 import PPO, SAC

    if dtype != "float32":
        return []
    options: dict[str, object] = {"optimizer_kwargs": {"fused": True}} if mode == "fused" else {}
    if mode == "fastnn":
        import fastnn.torch

        options = {"optimizer_class": fastnn.torch.optim.Adam}
    common = {"policy_kwargs": options, "learning_rate": 1e-6, "seed": 0, "device": "cpu"}
    if case.startswith("SAC"):
        agent = SAC("MlpPolicy", "Pendulum-v1", learning_starts=512, buffer_size=512, **common)
        update = partial(agent.train, gradient_steps=10, batch_size=agent.batch_size)
    else:
        agent = PPO("MlpPolicy", "Pendulum-v1", n_steps=512, n_epochs=1, **common)
        update = agent.train
    if mode == "fastnn":
        fastnn.torch.accelerate(agent.policy)
    agent.learn(512)
    return [update]


if __name__ == "__main__":
    modes = {"fastnn": "fastnn", "torch": "stock", "torch fused": "fused"}
    run_benchmark(
        "stable-baselines3 updates",
        CASES,
        {library: partial(create_variants, mode) for library, mode in modes.items()},
        ["torch", "stable-baselines3"],
        seconds=0.6,
    )
