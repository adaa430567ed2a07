"""AdamW that counts its steps in the parameter groups, where Megatron looks for those of Transformer Engine's."""

import torch


class Adam(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay, betas, eps, **_options):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in (group for group in self.param_groups if group["params"]):
            group["step"] = count = group.get("step", 0) + 1
            first, second = group["betas"]
            for each in group["params"]:
                if not (state := self.state[each]):
                    state.update(exp_avg=torch.zeros_like(each), exp_avg_sq=torch.zeros_like(each))
                mean = state["exp_avg"].lerp_(each.grad, 1 - first) / (1 - first**count)
                square = state["exp_avg_sq"].lerp_(each.grad.square(), 1 - second) / (1 - second**count)
                each.mul_(1 - group["lr"] * group["weight_decay"])
                each.addcdiv_(mean, square.sqrt() + group["eps"], value=-group["lr"])
