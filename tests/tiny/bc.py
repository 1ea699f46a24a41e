from tests.datasets import random_dataset


def settings(env):
    periods = {"eval_train_iters": 25, "log_train_iters": 7, "checkpoint_train_iters": 20}
    return {"dataset": random_dataset(env), "max_train_iters": 60, **periods}
