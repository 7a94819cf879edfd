import gc
import weakref

import httpx
from flwr.proto import control_pb2

from client_app.flower_internals import Control


def test_a_call_is_freed_without_the_garbage_collector(kits):
    """Or a model's chunks pile up for rounds: beside PyTorch, a full collection is rare."""
    responses, body = [], control_pb2.ListNodesResponse().SerializeToString()

    def answer(request):
        responses.append(weakref.ref(response := httpx.Response(200, content=iter([body]))))
        return response

    control = Control("localhost:1", kits.coordinator.members().ca)
    control._client._client._transport = httpx.MockTransport(answer)
    gc.disable()
    try:
        assert control.registered() == {}
        assert [response() for response in responses] == [None]
    finally:
        gc.enable()
