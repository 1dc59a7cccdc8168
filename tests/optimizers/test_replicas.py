"""TensorFlow's strategies, in processes of their own that run this file."""

import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from support.catalogue import make, tensorflow_only

import kopt
from kopt.testing import harness

pytestmark = [tensorflow_only, pytest.mark.slow]
NAMES = ["SGD", "Adam", "SOAP", "Prodigy", "ScheduleFreeAdamW"]


def start(job, **environment):
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        [sys.executable, __file__, job], env=environment, stdout=subprocess.PIPE, text=True
    )


def outcome(process):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def step_on_replicas(strategy, build_optimizer, gradients, calls=1):
    import tensorflow as tf

    with strategy.scope():
        optimizer, w = build_optimizer(), keras.Variable(np.zeros((2, 1), "float32"))
        optimizer.build([w])

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        value = tf.gather(tf.constant(gradients), replica)
        optimizer.apply(
            [tf.IndexedSlices(tf.fill((1, 1), value), tf.constant([0]), tf.constant([2, 1]))], [w]
        )

    run = tf.function(lambda: strategy.run(step))
    for _ in range(calls):
        run()
    copies = [float(x[0, 0]) for x in strategy.experimental_local_results(w.value)]
    return (
        [*copies, float(optimizer.dynamic_scale.numpy())]
        if hasattr(optimizer, "dynamic_scale")
        else copies
    )


def overflow(strategy, wrapper):
    return step_on_replicas(
        strategy, lambda: wrapper(kopt.Adam(), initial_scale=8.0), [1.0, np.inf]
    )


def small_state(strategy):
    """How far each replica's weights are from those of one device."""
    import tensorflow as tf

    def run(strategy):
        with strategy.scope():
            w = keras.Variable(np.zeros((64, 64), "float32"), name="w")
            optimizer = kopt.Adam(state_dtype="int8", groups=[kopt.Group("w", rate_scale=9)])
            optimizer.build([w])
        # An all-reduce needs a tensor that was computed on the replica, as a gradient is.
        step = tf.function(lambda g: strategy.run(lambda: optimizer.apply([g + 0], [w])))
        for number in range(5):
            step(tf.constant(harness.sixty_fourths(number, 64, 64) / strategy.num_replicas_in_sync))
        return [x.numpy() for x in strategy.experimental_local_results(w.value)]

    (expected,) = run(tf.distribute.get_strategy())
    return [float(np.abs(x - expected).max()) for x in run(strategy)]


def mirrored():
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    results = {
        clip: step_on_replicas(strategy, lambda clip=clip: kopt.SGD(1, **{clip: 1}), [3.0, -1.0])
        for clip in ("clipnorm", "clipvalue", "global_clipnorm")
    }
    results["accumulated"] = step_on_replicas(
        strategy, lambda: kopt.Adam(0.1, gradient_accumulation_steps=2), [1.0, 1.0], 4
    )
    results["skipped"] = step_on_replicas(
        strategy, lambda: kopt.Adam(skip_nonfinite=True), [1.0, np.nan]
    )
    results["int8"] = small_state(strategy)
    results["keras wrapper"] = overflow(strategy, keras.optimizers.LossScaleOptimizer)
    results["kopt wrapper"] = overflow(strategy, kopt.LossScaleOptimizer)
    with strategy.scope():
        network = harness.model(kopt.ScheduleFreeAdamW(), "mixed_float16", curvature=0)
    network.optimizer.beta_1 = 0.5
    found = harness.fit(
        network,
    )
    results["fit"] = harness.distance(
        found, harness.train(kopt.ScheduleFreeAdamW(beta_1=0.5), curvature=0)
    )
    with strategy.scope():
        parts = [keras.layers.Dense(2), keras.layers.BatchNormalization()]
        network = keras.Sequential([keras.Input((harness.SIZE,)), *parts, keras.layers.Dense(1)])
        network.compile(kopt.ScheduleFreeAdamW(kopt.schedules.Linear(0.1)), "mse")
    harness.fit(network, batch_size=12, epochs=2)
    hidden = parts[0](harness.EXAMPLES).numpy()
    results["norm"] = float(np.abs(parts[1].moving_mean.numpy() - hidden.mean(0)).max())
    with strategy.scope():
        network.compile(kopt.Muon(), "mse")
    harness.fit(network)
    network.optimizer.reset()
    results["muon"] = sum(x != "adamw" for x in network.optimizer.routing().values())
    return results


def test_two_replicas_give_the_known_values():
    results = outcome(start("mirrored"))
    assert results.pop("accumulated") == pytest.approx([-0.2, -0.2])
    assert results.pop("fit") < 1e-5 and results.pop("norm") < 1e-5 and results.pop("muon") == 1
    assert results.pop("skipped") == results.pop("int8") == [0, 0]
    clipped = {clip: [-1, -1] for clip in ("clipnorm", "clipvalue", "global_clipnorm")}
    assert results == clipped | {"keras wrapper": [0, 0, 8], "kopt wrapper": [0, 0, 4]}


def placed():
    """Under strategies with one copy of each variable: how far the weights end from the usual."""
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    central, gaps = tf.distribute.experimental.CentralStorageStrategy, []
    for strategy in (
        tf.distribute.OneDeviceStrategy("CPU:1"),
        central(["CPU:0", "CPU:1"], "CPU:1"),
    ):
        for name in NAMES:
            with strategy.scope():
                network = harness.model(make(name, use_ema=True))
            gaps.append(
                harness.distance(harness.fit(network), harness.train(make(name, use_ema=True)))
            )
    return gaps


def test_strategies_that_keep_one_copy_equal_one_device():
    assert max(outcome(start("placed"))) < 1e-4


def tracked():
    """The lab and its callback, on two replicas and on one device."""
    import tensorflow as tf
    from kopt.experiments import Problem, TrackingCallback
    from kopt.experiments.training.trainer import Trainer
    from support.lab import X, Y, client, regressor, run_trial

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    results = []
    for strategy in (
        tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]),
        tf.distribute.get_strategy(),
    ):

        def build(strategy=strategy):
            with strategy.scope():
                return regressor(optimizer=kopt.SGD(0.1))

        keras.utils.set_random_seed(0)
        callback = TrackingCallback()
        build().fit(X, Y, 20, verbose=0, callbacks=[callback], shuffle=False)
        run = client().get_run(callback.run_id).data
        trial = run_trial(Trainer(Problem(build, (X, Y))), batch_size=10, schedule="cosine")
        results.append([run.metrics["grad_norm"], int(run.params["batch_size"])])
        results[-1] += trial.curves["grad_norm"] + trial.curves["update_norm"]
        constant = run_trial(Trainer(Problem(build, (X, Y))), batch_size=10, schedule="constant")
        results[-1] += constant.curves["update_norm"]
    return results


def test_replicas_are_measured_like_one_device(folder):
    on_replicas, on_one = outcome(start("tracked"))
    assert on_replicas == pytest.approx(on_one, rel=1e-3) and on_one[1] == 20


def worker():
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    batches = harness.EXAMPLES.reshape(harness.STEPS, harness.BATCH, -1)[
        :, strategy.cluster_resolver.task_id
    ]
    results = {"overflow": overflow(strategy, kopt.LossScaleOptimizer)}
    for name in NAMES:
        with strategy.scope():
            optimizer, weights = make(name, global_clipnorm=2), harness.variables(count=3)
            optimizer.build(weights)

        def step(batch, optimizer=optimizer, weights=weights):
            optimizer.apply([(batch[w.name] + w / 2) / 2 for w in weights], weights)

        run = tf.function(lambda batch, step=step: strategy.run(step, (batch,)), autograph=False)
        for batch in batches:
            run(harness.split(batch))
        results[name] = {key: x.tolist() for key, x in harness.values(weights).items()}
    return results


def test_two_worker_processes_equal_one_device():
    from kopt.experiments.storage.server import free_port

    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(2)
    ]
    first, second = map(outcome, [start("worker", TF_CONFIG=config) for config in configs])
    assert first == second
    assert first["overflow"] == [0, 4]
    for name in NAMES:
        expected = harness.train(
            make(name, global_clipnorm=2), harness.variables(count=3), finalize=False
        )
        harness.assert_same(name, {key: np.array(x) for key, x in first[name].items()}, expected)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()), flush=True)
