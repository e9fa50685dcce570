from policyport.sources.base import Source


class TorchRL(Source):
    name = "TorchRL"

    def match(self, thing):
        return False
