from tests.datasets import random_dataset


def settings(env):
    return {
        "dataset": random_dataset(env),
        "reward_total_updates": 13,
        "reward_updates": 2,
        "reward_batch_size": 4,
        "pairs": 30,
        "min_snippet_steps": 3,
        "max_snippet_steps": 5,
        "reward": {"members": 2, "hidden_sizes": (8,), "learning_rate": 0.01},
    }
