"""Each optimiser in plain float64 NumPy, as its paper or its reference library states it.

An oracle takes a parameter and its gradient for each step, and returns the final parameter.
"""

import numpy as np

norm = np.linalg.norm


def sgd(x, gs, lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False):
    b = 0
    for t, g in enumerate(gs, 1):
        g = (-g if maximize else g) + weight_decay * x
        b = g if t == 1 or not momentum else momentum * b + (1 - dampening) * g
        x = x - lr * (g + momentum * b if nesterov else b)
    return x


def _moments(m, v, g, betas):
    return m + (1 - betas[0]) * (g - m), v + (1 - betas[1]) * (g**2 - v)


def adam(
    x, gs, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False, decoupled=False
):
    m = v = top = 0
    for t, g in enumerate(gs, 1):
        rate = lr(t) if callable(lr) else lr
        x, g = (x * (1 - rate * weight_decay), g) if decoupled else (x, g + weight_decay * x)
        m, v = _moments(m, v, g, betas)
        top = np.maximum(top, v) if amsgrad else v
        x = x - rate * m / (1 - betas[0] ** t) / (np.sqrt(top / (1 - betas[1] ** t)) + eps)
    return x


def adamax(x, gs, lr=2e-3, betas=(0.9, 0.999), eps=1e-8):
    m = u = 0
    for t, g in enumerate(gs, 1):
        m, u = m + (1 - betas[0]) * (g - m), np.maximum(betas[1] * u, abs(g) + eps)
        x = x - lr / (1 - betas[0] ** t) * m / u
    return x


def nadam(x, gs, lr=2e-3, betas=(0.9, 0.999), eps=1e-8, momentum_decay=4e-3):
    mu = betas[0] * (1 - 0.96 ** (np.arange(1, len(gs) + 2) * momentum_decay) / 2)
    m = v = 0
    for t, g in enumerate(gs, 1):
        m, v = _moments(m, v, g, betas)
        hat = mu[t] * m / (1 - mu[: t + 1].prod()) + (1 - mu[t - 1]) * g / (1 - mu[:t].prod())
        x = x - lr * hat / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return x


def radam(x, gs, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
    m = v = 0
    top = 2 / (1 - betas[1]) - 1
    for t, g in enumerate(gs, 1):
        m, v = _moments(m, v, g, betas)
        step, rho = m / (1 - betas[0] ** t), top - 2 * t * betas[1] ** t / (1 - betas[1] ** t)
        if rho > 5:
            r = np.sqrt((rho - 4) * (rho - 2) * top / (top - 4) / (top - 2) / rho)
            step = step * r * np.sqrt(1 - betas[1] ** t) / (np.sqrt(v) + eps)
        x = x - lr * step
    return x


def adagrad(x, gs, lr=0.01, lr_decay=0, initial_accumulator_value=0, eps=1e-10):
    total = initial_accumulator_value
    for done, g in enumerate(gs):
        total = total + g**2
        x = x - lr / (1 + done * lr_decay) * g / (np.sqrt(total) + eps)
    return x


def adadelta(x, gs, lr=1.0, rho=0.9, eps=1e-6):
    v = u = 0
    for g in gs:
        v = rho * v + (1 - rho) * g**2
        delta = np.sqrt(u + eps) / np.sqrt(v + eps) * g
        u, x = rho * u + (1 - rho) * delta**2, x - lr * delta
    return x


def rmsprop(x, gs, lr=0.01, alpha=0.99, eps=1e-8, momentum=0, centered=False):
    mean = v = b = 0
    for g in gs:
        mean, v = _moments(mean, v, g, (alpha, alpha))
        b = momentum * b + g / (np.sqrt(v - centered * mean**2) + eps)
        x = x - lr * b
    return x


def rprop(x, gs, lr=0.01, etas=(0.5, 1.2), step_sizes=(1e-6, 50)):
    last, size = 0, lr
    for g in gs:
        turn = np.sign(g * last)
        size = np.clip(size * np.select([turn < 0, turn > 0], etas, 1), *step_sizes)
        last = g * (turn >= 0)
        x = x - size * np.sign(last)
    return x


def adafactor(x, gs, lr=0.01, eps=(1e-7, 1e-3), d=1.0, weight_decay=0):
    rows = columns = v = 0
    for t, g in enumerate(gs, 1):
        beta = 1 - t**-0.8
        alpha = max(eps[1], norm(x) / x.size**0.5) * min(lr, t**-0.5)
        if g.ndim > 1:
            rows = beta * rows + (1 - beta) * (g**2).mean(-1, keepdims=True)
            columns = beta * columns + (1 - beta) * (g**2).mean(-2, keepdims=True)
            v = rows @ columns / np.maximum(rows.mean(-2, keepdims=True), eps[0])
        else:
            v = beta * v + (1 - beta) * g**2
        u = g / np.maximum(np.sqrt(v), eps[0])
        x = x * (1 - lr * weight_decay) - alpha * u / max(1, norm(u) / u.size**0.5 / d)
    return x


def muon(x, gs, lr=1e-3, weight_decay=0.1, momentum=0.95):
    m = 0
    for g in gs:
        m = m + (1 - momentum) * (g - m)
        # A Newton-Schulz step is a polynomial of the singular values.
        left, s, right = np.linalg.svd(g + momentum * (m - g), full_matrices=False)
        s = s / norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        scale = max(1, x.shape[0] / x.shape[1]) ** 0.5
        x = x * (1 - lr * weight_decay) - lr * scale * (left * s) @ right
    return x


def lion(x, gs, lr=1e-4, betas=(0.9, 0.99), weight_decay=1e-3):
    m = 0
    for g in gs:
        x = x - lr * (np.sign(m + (1 - betas[0]) * (g - m)) + weight_decay * x)
        m = m + (1 - betas[1]) * (g - m)
    return x


def adabelief(x, gs, lr=1e-3, betas=(0.9, 0.999), eps=1e-16, eps_root=1e-16):
    m = s = 0
    for t, g in enumerate(gs, 1):
        m = m + (1 - betas[0]) * (g - m)
        s = betas[1] * s + (1 - betas[1]) * (g - m) ** 2 + eps_root
        x = x - lr * m / (1 - betas[0] ** t) / (np.sqrt(s / (1 - betas[1] ** t)) + eps)
    return x


def yogi(x, gs, lr=1e-3, betas=(0.9, 0.999), eps=1e-3):
    m, v = 0, 1e-6
    for t, g in enumerate(gs, 1):
        m, v = m + (1 - betas[0]) * (g - m), v + (1 - betas[1]) * np.sign(g**2 - v) * g**2
        x = x - lr * m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return x


def lamb(x, gs, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0):
    m = v = 0
    for t, g in enumerate(gs, 1):
        m, v = _moments(m, v, g, betas)
        u = m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps) + weight_decay * x
        x = x - lr * (norm(x) / norm(u) if norm(x) and norm(u) else 1) * u
    return x


def lars(x, gs, lr=0.1, weight_decay=0, trust_coefficient=1e-3, momentum=0.9):
    b = 0
    for g in gs:
        g = g + weight_decay * x
        b = momentum * b + lr * (trust_coefficient * norm(x) / norm(g) if norm(x) else 1) * g
        x = x - b
    return x


def oadam(x, gs, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
    m = v = 0
    us = []
    for t, g in enumerate(gs, 1):
        m, v = _moments(m, v, g, betas)
        hat = betas[0] * m / (1 - betas[0] ** (t + 1)) + (1 - betas[0]) * g / (1 - betas[0] ** t)
        us.append(hat / (np.sqrt(v / (1 - betas[1] ** t)) + eps))
        x = x - lr * (2 * us[-1] - us[max(t - 2, 0)])
    return x


def decayed(x, gs, lr, weight_decay, sign_decay):
    for g in gs:
        x = x - lr * (g + weight_decay * x + sign_decay * np.sign(x))
    return x


def clipped(gs, limit):
    return [g * min(1, limit / (norm(g) + 1e-6)) for g in gs]


def means(gs, steps):
    return [sum(gs[n - steps : n]) / steps for n in range(steps, len(gs) + 1, steps)]
