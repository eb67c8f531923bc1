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
