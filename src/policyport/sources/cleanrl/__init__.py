from policyport.sources.base import Source


class CleanRL(Source):
    name = "CleanRL"

    def match(self, thing):
        return False
