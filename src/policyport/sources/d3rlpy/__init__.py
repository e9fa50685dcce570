from policyport.sources.base import Source


class D3rlpy(Source):
    name = "D3rlpy"

    def match(self, thing):
        return False
