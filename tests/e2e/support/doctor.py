"""What `stepwell doctor --json` prints."""

import json


class Report:
    def __init__(self, process):
        self.json = json.loads(process.stdout)
        self.outcome = {check["name"]: check["outcome"] for check in self.json["checks"]}
        self.detail = {check["name"]: check["detail"] for check in self.json["checks"]}
        self.failed = [name for name, outcome in self.outcome.items() if outcome == "failed"]
        assert self.json["safe"] == (process.status == 0) == (not self.failed)
