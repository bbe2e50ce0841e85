"""The errors for training loops in which a step in backward would give another result."""

ACCUMULATE = (
    "Run every backward but a step's last inside `with optimizer.accumulating():`. Weights that "
    "several checkpointed segments use need use_reentrant=False."
)


def second_gradient(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} got a second gradient, but step_in_backward=True has already stepped it. "
        f"{ACCUMULATE} After a backward that failed, call step() to end its iteration."
    )


def repeated(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} got a second gradient, and step_in_backward=True would have stepped it on the "
        f"first. {ACCUMULATE} Nothing has been stepped."
    )


def changed(what: str, has_stepped: bool) -> RuntimeError:
    outcome = "Some parameters have already been" if has_stepped else "Nothing has been"
    causes = ", as with clip_grad_norm_, GradScaler or DDP" * what.startswith("the gradient")
    return RuntimeError(
        f"{what} changed between backward and step(){causes}. That is too late for "
        f"step_in_backward=True: make the change before backward, or turn the option off. "
        f"{outcome} stepped."
    )


def loss_scaled() -> RuntimeError:
    return RuntimeError(
        "GradScaler needs all gradients to decide on a step, so it cannot be used with "
        "step_in_backward=True; bfloat16 needs no scaler"
    )


def unreduced() -> RuntimeError:
    return RuntimeError(
        "step_in_backward=True would step on this process's own gradients, since "
        "DistributedDataParallel, ZeRO and FullyShardedDataParallel reduce them later. Among "
        "several processes it needs DTensor parameters: use fully_shard, or turn the option off."
    )
