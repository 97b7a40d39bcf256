"""A model of the CloudWatch calls of `spotfall selftest`. The alarms and the dashboard are those on ministack.

ministack has no metric math, so each alarm gets one expression here, and any expression gives a value.
"""

from typing import Any

import cbor2
from botocore import xform_name
from botocore.validate import validate_parameters

from .fleet import Refused

Request = dict[str, Any]
HEADERS = {"Content-Type": "application/cbor", "smithy-protocol": "rpc-v2-cbor"}


class CloudWatch:
    def __init__(self, ministack: Any) -> None:
        self.ministack = ministack
        self.alarms_fire = True
        self.takes_expressions = True

    def __call__(self, _method: str, path: str, _headers: Any, body: bytes) -> tuple[int, dict[str, str], bytes]:
        operation = self.ministack.meta.service_model.operation_model(path.split("/")[-1])
        request = cbor2.loads(body)
        validate_parameters(request, operation.input_shape)
        try:
            reply = getattr(self, xform_name(operation.name))(request)
        except Refused as refusal:
            return 400, HEADERS, cbor2.dumps({"__type": refusal.kind, "message": str(refusal)})
        validate_parameters(reply, operation.output_shape)
        return 200, HEADERS, cbor2.dumps(reply)

    def describe_alarms(self, request: Request) -> Request:
        alike = {
            "StateValue": "ALARM" if self.alarms_fire else "OK",
            "Metrics": [{"Id": "a", "Expression": "TIME_SERIES(1)"}],
        }
        found = self.ministack.describe_alarms(**request)["MetricAlarms"]
        return {"MetricAlarms": [{"AlarmName": each["AlarmName"], **alike} for each in found]}

    def get_dashboard(self, request: Request) -> Request:
        return {"DashboardBody": self.ministack.get_dashboard(**request)["DashboardBody"]}

    def get_metric_data(self, request: Request) -> Request:
        [query] = request["MetricDataQueries"]
        if not self.takes_expressions:
            raise Refused("ValidationError", f"Error in expression '{query['Id']}'")
        return {"MetricDataResults": [{"Id": query["Id"], "StatusCode": "Complete", "Values": [1.0]}]}
