from policyport.sources.base import Source


class RLlib(Source):
    name = "RLlib"

    def match(self, thing):
        return False
