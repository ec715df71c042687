"""Times libcirkit, an optional peer that runs in an environment of its own.

Usage: python cirkit_peer.py ROWS.npy. It prints the seconds that a pass over the rows takes, for
`log_prob` and for stepwise EM, by batch size. The rows must number a multiple of 4,096.
"""

import json
import statistics
import sys
import time

import numpy as np
import torch
from cirkit.backend.torch.em_optimizer import EM
from cirkit.pipeline import PipelineContext
from cirkit.templates.data_modalities import tabular_data
from cirkit.templates.utils import Parameterization, parameterization_to_factory


def hidden_chow_liu(x):
    """With "cp-t" layers, its fastest, the model has the same shape as ours."""
    plain = Parameterization(activation="none", initialization="dirichlet")
    leaves = {"num_categories": 2, "probs_factory": parameterization_to_factory(plain)}
    symbolic = tabular_data(
        "chow-liu-tree",
        data=x,
        input_layers={"name": "categorical", "args": leaves},
        num_input_units=32,
        num_sum_units=32,
        sum_product_layer="cp-t",
        sum_weight_param=plain,
    )
    context = PipelineContext(backend="torch", semiring="lse-sum", fold=True, optimize=True)
    return context.compile(symbolic)


def seconds(step, x, batch_size):
    step(x[:batch_size])
    samples = []
    while sum(samples) < 2:
        start = time.perf_counter()
        for batch in x.split(batch_size):
            step(batch)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def main():
    x = torch.tensor(np.load(sys.argv[1]))
    circuit = hidden_chow_liu(x)
    with torch.no_grad():
        eager = {size: seconds(circuit, x, size) for size in (128, 512, 2048, 4096)}
        compiled = seconds(torch.compile(circuit, dynamic=False), x, 1024)
        before = circuit(x).mean()
    optimizer = EM(circuit, lr=0.3, pseudocount=0.02)

    def learn(batch):
        optimizer.zero_grad()
        circuit(batch).sum().backward()
        optimizer.step()

    epoch = {size: seconds(learn, x, size) for size in (512, 2048)}
    assert circuit(x).mean() > before, "EM did not learn"
    print(json.dumps({"eager": min(eager.values()), "compiled": compiled, "epoch": epoch}))


if __name__ == "__main__":
    main()
