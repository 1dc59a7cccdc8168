"""Each rule again in float64 NumPy, from its paper and without kopt's helpers.

Each is a generator for one variable: it is sent (g, w, t, rate) and yields the new w.
"""

import numpy as np

from . import trajectories


def follow(rule, rate, shapes=trajectories.SHAPES, **settings):
    runners = [rule(**settings) for _ in shapes]
    for runner in runners:
        next(runner)

    def step(grads, weights, t):
        now = rate(t - 1) if callable(rate) else rate
        return [r.send((g, w, t, now)) for r, g, w in zip(runners, grads, weights, strict=True)]

    return trajectories.follow(step, shapes)


def _root(x, epsilon, inside):
    return np.sqrt(x + epsilon) if inside else np.sqrt(x) + epsilon


def _careful(step, g, cautious):
    mask = step * g > 0
    return step * mask / max(mask.mean(), 1e-3) if cautious else step


def sgd(momentum=0.0, nesterov=False, cautious=False):
    v = w = 0
    while True:
        g, w, _, rate = yield w
        v = momentum * v + rate * g
        w = w - _careful(momentum * v + rate * g if nesterov else v, g, cautious)


def debiased_momentum(beta_1=0.9):
    v = w = 0
    while True:
        g, w, t, rate = yield w
        v = beta_1 * v + (1 - beta_1) * g
        w = w - rate * v / (1 - beta_1**t)


def adagrad(initial_accumulator_value=0.0, epsilon=1e-8, epsilon_in_root=True):
    total, w = initial_accumulator_value, 0
    while True:
        g, w, _, rate = yield w
        total = total + g**2
        w = w - rate * g / _root(total, epsilon, epsilon_in_root)


def rmsprop(
    rho=0.9, momentum=0.0, epsilon=1e-8, centered=False, bias_correction=False, epsilon_in_root=True
):
    square = mean = v = w = 0
    while True:
        g, w, t, rate = yield w
        square, mean = rho * square + (1 - rho) * g**2, rho * mean + (1 - rho) * g
        filled = 1 - rho**t if bias_correction else 1
        spread = square / filled - centered * (mean / filled) ** 2
        v = momentum * v + rate * g / _root(spread, epsilon, epsilon_in_root)
        w = w - v


def adam(
    beta_1=0.9,
    beta_2=0.999,
    epsilon=1e-8,
    amsgrad=False,
    epsilon_in_root=False,
    weight_decay=0.0,
    cautious=False,
):
    m = v = peak = w = 0
    while True:
        g, w, t, rate = yield w
        m, v = beta_1 * m + (1 - beta_1) * g, beta_2 * v + (1 - beta_2) * g**2
        peak = np.maximum(peak, v) if amsgrad else v
        step = m / (1 - beta_1**t) / _root(peak / (1 - beta_2**t), epsilon, epsilon_in_root)
        w = w - rate * (_careful(step, g, cautious) + weight_decay * w)


def lookahead(inner, sync_period=5, slow_step_size=0.5, **settings):
    fast, slow, w = inner(**settings), None, 0
    next(fast)
    while True:
        g, w, t, rate = yield w
        slow = w if slow is None else slow
        w = fast.send((g, w, t, rate))
        if t % sync_period == 0:
            w = slow = slow + slow_step_size * (w - slow)


def soap(
    beta_1=0.95, beta_2=0.95, epsilon=1e-8, precondition_frequency=10, max_precondition_dim=2048
):
    g, w, _, _ = yield
    shape = g.shape
    g = g.reshape(-1, shape[-1])
    used = [len(shape) > 1 and n <= max_precondition_dim for n in g.shape]
    factors = [(1 - beta_2) * g @ g.T, (1 - beta_2) * g.T @ g]
    q = [
        np.linalg.eigh(f)[1][:, ::-1] if use else np.eye(len(f))
        for f, use in zip(factors, used, strict=True)
    ]
    m = v = np.zeros_like(g)
    while True:
        g, w, t, rate = yield w
        g, k = g.reshape(m.shape), t - 1
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * (q[0].T @ g @ q[1]) ** 2
        step = q[0] @ ((q[0].T @ m @ q[1]) / (np.sqrt(v) + epsilon)) @ q[1].T
        w = w - rate * np.sqrt(1 - beta_2**k) / (1 - beta_1**k) * step.reshape(shape)
        for side, outer in enumerate([g @ g.T, g.T @ g]):
            factors[side] = beta_2 * factors[side] + (1 - beta_2) * outer
            if used[side] and k % precondition_frequency == 0:
                order = np.argsort(-np.diag(q[side].T @ factors[side] @ q[side]))
                v = v.take(order, side)
                q[side] = np.linalg.qr(factors[side] @ q[side][:, order])[0]


def shampoo(
    beta_1=0.9,
    beta_2=0.999,
    epsilon=1e-8,
    matrix_epsilon=1e-6,
    precondition_frequency=10,
    block_size=256,
    max_precondition_dim=8192,
):
    def cuts(n):
        length = n if n > max_precondition_dim else -(-n // -(-n // block_size))
        return [slice(i, i + length) for i in range(0, n, length)]

    def inverse_root(factor, degree):
        values, vectors = np.linalg.eigh(factor)
        return (
            vectors @ np.diag((values + matrix_epsilon * values.max()) ** (-1 / degree)) @ vectors.T
        )

    factors, roots = {}, {}
    m = v = w = 0
    while True:
        g, w, t, rate = yield w
        m, v = beta_1 * m + (1 - beta_1) * g, beta_2 * v + (1 - beta_2) * g**2
        step = m / (1 - beta_1**t) / (np.sqrt(v / (1 - beta_2**t)) + epsilon)
        blocks = [(r, c) for r in cuts(g.shape[0]) for c in cuts(g.shape[1])] if g.ndim == 2 else []
        sides = [side for side, n in enumerate(g.shape) if n <= max_precondition_dim]
        for i, block in enumerate(blocks):
            direction = m[block]
            for side in sides:
                outer = g[block].T @ g[block] if side else g[block] @ g[block].T
                factors[i, side] = beta_2 * factors.get((i, side), 0) + (1 - beta_2) * outer
                if t % precondition_frequency == 0:
                    roots[i, side] = inverse_root(factors[i, side], 2 * len(sides))
                if (i, side) in roots:
                    direction = direction @ roots[i, side] if side else roots[i, side] @ direction
            if t >= precondition_frequency:
                step[block] = direction * np.linalg.norm(step[block]) / np.linalg.norm(direction)
        w = w - rate * step
