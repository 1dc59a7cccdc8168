"""The newer rules in float64 NumPy, in the notation of their papers. See `numpy_rules`."""

import numpy as np

from .numpy_rules import adam


def adamw(weight_decay=0.01, **settings):
    return adam(weight_decay=weight_decay, **settings)


def nadam(beta_1=0.9, beta_2=0.999, epsilon=1e-8):
    m = n = w = 0
    while True:
        g, w, t, rate = yield w
        m, n = beta_1 * m + (1 - beta_1) * g, beta_2 * n + (1 - beta_2) * g**2
        m_hat = beta_1 * m / (1 - beta_1 ** (t + 1)) + (1 - beta_1) * g / (1 - beta_1**t)
        w = w - rate * m_hat / (np.sqrt(n / (1 - beta_2**t)) + epsilon)


def radam(beta_1=0.9, beta_2=0.999, epsilon=1e-8):
    limit, m, v, w = 2 / (1 - beta_2) - 1, 0, 0, 0
    while True:
        g, w, t, rate = yield w
        m, v = beta_1 * m + (1 - beta_1) * g, beta_2 * v + (1 - beta_2) * g**2
        rho, step = limit - 2 * t * beta_2**t / (1 - beta_2**t), m / (1 - beta_1**t)
        if rho > 5:
            r = np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
            step = step * r * np.sqrt(1 - beta_2**t) / (np.sqrt(v) + epsilon)
        w = w - rate * step


def adamax(beta_1=0.9, beta_2=0.999, epsilon=1e-8):
    m = u = w = 0
    while True:
        g, w, t, rate = yield w
        m, u = beta_1 * m + (1 - beta_1) * g, np.maximum(beta_2 * u, np.abs(g) + epsilon)
        w = w - rate / (1 - beta_1**t) * m / u


def adadelta(rho=0.9, epsilon=1e-6):
    gradients = steps = w = 0
    while True:
        g, w, _, rate = yield w
        gradients = rho * gradients + (1 - rho) * g**2
        delta = -np.sqrt(steps + epsilon) / np.sqrt(gradients + epsilon) * g
        steps, w = rho * steps + (1 - rho) * delta**2, w + rate * delta


def adabelief(beta_1=0.9, beta_2=0.999, epsilon=1e-16):
    m = s = w = 0
    while True:
        g, w, t, rate = yield w
        m = beta_1 * m + (1 - beta_1) * g
        s = beta_2 * s + (1 - beta_2) * (g - m) ** 2 + epsilon
        w = w - rate * m / (1 - beta_1**t) / (np.sqrt(s / (1 - beta_2**t)) + epsilon)


def yogi(beta_1=0.9, beta_2=0.999, epsilon=1e-3):
    m, v, w = 0, 1e-6, 0
    while True:
        g, w, t, rate = yield w
        m, v = beta_1 * m + (1 - beta_1) * g, v - (1 - beta_2) * np.sign(v - g**2) * g**2
        w = w - rate * m / (1 - beta_1**t) / (np.sqrt(v / (1 - beta_2**t)) + epsilon)


def adopt(beta_1=0.9, beta_2=0.9999, epsilon=1e-6):
    g, w, _, _ = yield
    m, v = 0, g**2
    while True:
        g, w, t, rate = yield w
        c = (t - 1) ** 0.25
        m = beta_1 * m + (1 - beta_1) * np.clip(g / np.maximum(np.sqrt(v), epsilon), -c, c)
        v, w = beta_2 * v + (1 - beta_2) * g**2, w - rate * m


def ademamix(
    beta_1=0.9, beta_2=0.999, epsilon=1e-8, beta_3=0.9999, alpha=5, warmup_steps=1, weight_decay=0
):
    fast = slow = v = w = 0
    while True:
        g, w, t, rate = yield w
        done, first, last = min(t / warmup_steps, 1), np.log(beta_1), np.log(beta_3)
        now = np.exp(first * last / ((1 - done) * last + done * first))
        fast, slow = beta_1 * fast + (1 - beta_1) * g, now * slow + (1 - now) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        mix = fast / (1 - beta_1**t) + done * alpha * slow
        w = w - rate * (mix / (np.sqrt(v / (1 - beta_2**t)) + epsilon) + weight_decay * w)


def adan(beta_1=0.98, beta_2=0.92, epsilon=1e-8, beta_3=0.99, weight_decay=0):
    # The paper's β is the weight of the new term, so it is one minus that of every library.
    b1, b2, b3 = 1 - beta_1, 1 - beta_2, 1 - beta_3
    m, v, n, w, last = 0, 0, 0, 0, None
    while True:
        g, w, t, rate = yield w
        change, last = (0 if last is None else g - last), g
        m, v = (1 - b1) * m + b1 * g, (1 - b2) * v + b2 * change
        n = (1 - b3) * n + b3 * (g + (1 - b2) * change) ** 2
        ahead = m / (1 - beta_1**t) + (1 - b2) * v / (1 - beta_2**t)
        step = rate * ahead / (np.sqrt(n / (1 - beta_3**t)) + epsilon)
        w = (w - step) / (1 + weight_decay * rate)


def lion(beta_1=0.9, beta_2=0.99, weight_decay=0):
    m = w = 0
    while True:
        g, w, _, rate = yield w
        w = w - rate * (np.sign(beta_1 * m + (1 - beta_1) * g) + weight_decay * w)
        m = beta_2 * m + (1 - beta_2) * g


def lamb(beta_1=0.9, beta_2=0.999, epsilon=1e-6, weight_decay=0):
    m = v = w = 0
    while True:
        g, w, t, rate = yield w
        m, v = beta_1 * m + (1 - beta_1) * g, beta_2 * v + (1 - beta_2) * g**2
        r = m / (1 - beta_1**t) / (np.sqrt(v / (1 - beta_2**t)) + epsilon) + weight_decay * w
        w = w - rate * np.linalg.norm(w) / np.linalg.norm(r) * r


def lars(momentum=0.9, nesterov=False, trust_coefficient=1e-3, epsilon=0, weight_decay=0):
    v = w = 0
    while True:
        g, w, _, rate = yield w
        g = g + weight_decay * w
        local = rate * trust_coefficient * np.linalg.norm(w) / (np.linalg.norm(g) + epsilon)
        v = momentum * v + local * g
        w = w - (momentum * v + local * g if nesterov else v)


def adafactor(beta_2_decay=-0.8, epsilon_1=1e-30, clip_threshold=1, min_dim_size_to_factor=128):
    def rms(x):
        return np.sqrt(np.mean(x**2))

    rows = columns = v = w = 0
    while True:
        g, w, t, rate = yield w
        beta, square = 1 - t**beta_2_decay, g**2 + epsilon_1
        if g.ndim == 2 and min(g.shape) >= min_dim_size_to_factor:
            rows = beta * rows + (1 - beta) * square.sum(1)
            columns = beta * columns + (1 - beta) * square.sum(0)
            v = np.outer(rows, columns) / rows.sum()
        else:
            v = beta * v + (1 - beta) * square
        u = g / np.sqrt(v)
        w = w - max(1e-3, rms(w)) * min(rate, t**-0.5) * u / max(1, rms(u) / clip_threshold)


def ftrl(
    learning_rate_power=-0.5,
    initial_accumulator_value=0.1,
    l1_regularization_strength=0,
    l2_regularization_strength=0,
    l2_shrinkage_regularization_strength=0,
    beta=0,
    weight_decay=0,
):
    l1, l2, power = l1_regularization_strength, l2_regularization_strength, -learning_rate_power
    n, z, w = initial_accumulator_value, 0, 0
    while True:
        g, w, _, rate = yield w
        w = w - rate * weight_decay * w
        sigma, n = ((n + g**2) ** power - n**power) / rate, n + g**2
        z = z + g + 2 * l2_shrinkage_regularization_strength * w - sigma * w
        w = np.where(
            np.abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((beta + n**power) / rate + 2 * l2)
        )


def muon(
    momentum=0.95, nesterov=True, ns_steps=5, rms_rate=0.2, weight_decay=0, adam_lr_ratio=1, **rest
):
    vectors = adam(**{name.removeprefix("adam_"): x for name, x in rest.items()})
    m, w = 0, next(vectors)
    while True:
        g, w, t, rate = yield w
        if g.ndim == 1:
            w = vectors.send((g, w, t, rate * adam_lr_ratio))
            continue
        m = momentum * m + (1 - momentum) * g
        ahead = momentum * m / (1 - momentum ** (t + 1)) + (1 - momentum) * g / (1 - momentum**t)
        # The iteration acts on each singular value by itself.
        u, s, vt = np.linalg.svd(ahead if nesterov else m, full_matrices=False)
        s = s / np.linalg.norm(s)
        for _ in range(ns_steps):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        inputs, outputs = g.shape
        scale = rms_rate * max(g.shape) ** 0.5 if rms_rate else max(1, outputs / inputs) ** 0.5
        w = w - rate * (scale * (u * s) @ vt + weight_decay * w)


def _schedule_free(direction, beta, weight_decay=0, warmup_steps=1, r=0, weight_lr_power=2):
    g, y, t, rate = yield
    x, z, total = y, y, 0
    while True:
        rate = rate * min(1, t / warmup_steps)
        z = z - rate * (direction(g, t) + weight_decay * y)
        weight = t**r * rate**weight_lr_power
        total += weight
        x = (1 - weight / total) * x + weight / total * z
        g, y, t, rate = yield (1 - beta) * z + beta * x


def schedulefreesgd(momentum=0.9, **settings):
    return _schedule_free(lambda g, _: g, momentum, **settings)


def schedulefreeadamw(beta_1=0.9, beta_2=0.999, epsilon=1e-8, **settings):
    v = 0

    def direction(g, t):
        nonlocal v
        v = beta_2 * v + (1 - beta_2) * g**2
        return g / (np.sqrt(v / (1 - beta_2**t)) + epsilon)

    return _schedule_free(direction, beta_1, **settings)


def prodigy(beta_1=0.9, beta_2=0.999, epsilon=1e-8, d0=1e-6, d_coef=1):
    """Its sums run over all weights, so it must be given them as one variable."""
    m, v, r, s, d, w, start = 0, 0, 0, 0, d0, 0, None
    while True:
        g, w, _, rate = yield w
        start, root = w if start is None else start, np.sqrt(beta_2)
        m, v = beta_1 * m + (1 - beta_1) * d * g, beta_2 * v + (1 - beta_2) * d**2 * g**2
        r = root * r + (1 - root) * rate * d**2 * np.sum(g * (start - w))
        s = root * s + (1 - root) * rate * d**2 * g
        following = max(d, d_coef * r / np.abs(s).sum())
        d, w = following, w - rate * d * m / (np.sqrt(v) + following * epsilon)
