import torch


class Recorder(torch.nn.Module):
    """A model that remembers the ids that it is given."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def forward(self, id):
        self.seen += id.tolist()
        return {"loss": (self.weight * id).mean()}


class Echo(torch.nn.Module):
    """A model whose logits are the ids that it is given, and whose loss is their mean."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, id, return_loss=True):
        return {"loss": (self.weight * id).mean(), "logits": id[:, None]}
