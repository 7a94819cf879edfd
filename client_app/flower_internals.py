"""Every use of Flower's private names: its Fleet, Control and Runtime clients, as of 1.42.

Flower's own programs install and run whatever bundle a run brings, in a new process each time. With
these, both ends speak the same protocol from one warm process, and run their installed code.
"""

import contextlib
import hashlib
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import message_to_proto
from flwr.proto import control_pb2, fleet_pb2, runtime_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import NodeStatus, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as objects
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, public_key_to_bytes
from flwr.supercore.retry import RetryInvoker, exponential
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsilo_core.keys import PrivateKey, parse_public, public_text

FLEET_CALLS = (
    "activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages",
    "pull-object", "push-object", "confirm-message-received",
)  # fmt: skip
"""All that a site calls under `/v1/fleet/`. It never asks for a run's bundle or settings."""
_HEARTBEAT_SECONDS = 20  # promised; after twice this long in silence, a node is offline
_BEAT_SECONDS = 5
_SUPERLINK = Node(node_id=1)


class LinkError(Exception):
    """The SuperLink cannot be reached, or no longer knows this node or run."""


class NotTrusted(LinkError):
    """Its certificate is not the one that the CA vouches for."""


class NotAuthenticated(LinkError):
    pass


class NotActivated(LinkError):
    """The key is unknown, or a node with it is online."""


class RunIsOver(LinkError):
    pass


class Presence(NamedTuple):
    """One stay of a node online."""

    node: int
    since: str


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPStatusError as error:
        flower = FlowerError.from_json(error.response.text)
        kinds: dict[object, type[LinkError]] = {
            ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED: NotActivated,
            ApiErrorCode.FLEET_RUN_STATUS_NOT_ALLOWED: RunIsOver,
        }
        status = error.response.status_code
        otherwise = NotAuthenticated if status == httpx.codes.UNAUTHORIZED else LinkError
        raise kinds.get(flower and flower.code, otherwise)(f"HTTP {status}") from None
    except (httpx.HTTPError, objects.ObjectPullError, objects.ObjectPushError) as error:
        kind = NotTrusted if "CERTIFICATE_VERIFY_FAILED" in str(error) else LinkError
        raise kind(str(error) or type(error).__name__) from None


def _client(kind: Any, address: str, ca: str, *interceptors: Any, **options: Any) -> Any:
    trust = ssl.create_default_context(cadata=ca)
    client = kind(f"https://{address}", interceptors=interceptors, verify=trust, **options)
    if address.startswith(("127.0.0.1:", "localhost:")):
        client._client._mounts.clear()  # the environment's proxies
    client._client.follow_redirects = False  # no peer may point a site at another address
    client._client.event_hooks["response"].append(_untie)
    return client


def _untie(response: httpx.Response) -> None:
    """A response and its stream refer to each other, so each chunk would await the collector."""
    response.read()
    response.stream = httpx.ByteStream(b"")


class _Link:
    """What a node and a run share: heartbeats, and messages that travel in chunks."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._node = _SUPERLINK
        self._silence = threading.Event()

    def _keep_alive(self, beat: Callable[[], object]) -> None:
        def go_on(silence: threading.Event) -> None:
            while not silence.wait(_BEAT_SECONDS):
                with contextlib.suppress(LinkError), _translated():  # the next call will tell
                    beat()

        self._silence = threading.Event()
        threading.Thread(target=go_on, args=[self._silence], daemon=True).start()

    def _push(self, message: Message, announce: Callable[..., Any]) -> str:
        message.metadata.__dict__["_message_id"] = message_id = message.object_id
        with no_object_id_recompute():
            answer = announce(
                messages_list=[message_to_proto(remove_content_from_message(message))],
                message_object_trees=[get_object_tree(message)],
            )
            push = calls.make_push_object_fn_protobuf(
                self._client.PushObject, self._node, message.metadata.run_id, answer.session_id
            )
            wanted = set(answer.objects_to_push)
            objects.push_objects(get_all_nested_objects(message), push, object_ids_to_push=wanted)
        return message_id

    def _pull(self, run: int, tree: Any, still_coming: Callable[[], bool]) -> Message:
        """A message is announced before its chunks have arrived."""
        pull = calls.make_pull_object_fn_protobuf(self._client.PullObject, self._node, run)

        def pull_chunk(name: str) -> bytes:
            try:
                return pull(name)
            except objects.ObjectUnavailableError:
                if still_coming():
                    raise
                raise LinkError("the sender has gone") from None

        confirm = calls.make_confirm_message_received_fn_protobuf(
            self._client.ConfirmMessageReceived, self._node, run
        )
        message = objects.pull_and_inflate_object_from_tree(
            tree, pull_chunk, confirm, return_type=Message, max_time=None,
            max_tries_per_object=None, initial_backoff=0.05, backoff_cap=0.5,
        )  # fmt: skip
        message.metadata.__dict__["_message_id"] = tree.object_id
        return message


class SuperNode(_Link):
    """A site's connection. It only calls out, and listens on no port."""

    def __init__(self, address: str, ca: str, key: PrivateKey) -> None:
        retries = RetryInvoker(exponential, httpx.TransportError, max_tries=3, max_time=None)
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        super().__init__(_client(FleetHttpClient, address, ca, signer, retry_invoker=retries))
        self._public = public_key_to_bytes(key.public_key())

    @_translated()
    def go_online(self) -> int:
        beat = {"heartbeat_interval": _HEARTBEAT_SECONDS}
        request = fleet_pb2.ActivateNodeRequest(public_key=self._public, **beat)
        self._node = Node(node_id=self._client.ActivateNode(request).node_id)
        heartbeat = SendNodeHeartbeatRequest(node=self._node, **beat)
        self._keep_alive(lambda: self._client.SendNodeHeartbeat(heartbeat))
        return self._node.node_id

    def go_offline(self, node: int) -> None:
        """Also for a node that was killed, which could otherwise not return until it times out."""
        self._silence.set()
        with contextlib.suppress(LinkError), _translated():
            self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node))

    @_translated()
    def receive(self) -> Message | None:
        """The newest message: the server waits for one reply at a time."""
        request, newest = fleet_pb2.PullMessagesRequest(node=self._node), None
        while (answer := self._client.PullMessages(request)).messages_list:
            newest = answer.messages_list[0].metadata.run_id, answer.message_object_trees[0]
        if newest is None:
            return None
        run, tree = newest
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run, self._node.node_id, 1
        return self._pull(run, tree, still_coming=lambda: True)

    @_translated()
    def reply(self, message: Message) -> None:
        request = fleet_pb2.PushMessagesRequest
        self._push(message, lambda **kw: self._client.PushMessages(request(node=self._node, **kw)))


class Control:
    """The SuperLink's Control API, on loopback."""

    def __init__(self, address: str, ca: str) -> None:
        self._client = _client(ControlHttpClient, address, ca)

    @_translated()
    def registered(self) -> dict[str, int]:
        """Node ids, by public key."""
        nodes = self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        return {_key_of(n): n.node_id for n in nodes if n.status != NodeStatus.UNREGISTERED}

    @_translated()
    def register(self, name: str, key: str) -> None:
        public = public_key_to_bytes(parse_public(key))
        self._client.RegisterNode(control_pb2.RegisterNodeRequest(public_key=public, name=name))

    @_translated()
    def unregister(self, node: int) -> None:
        self._client.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node))

    @_translated()
    def start_run(self, files: Mapping[str, bytes | Path]) -> int:
        bundle, _ = build_fab_from_files(files)
        fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        return int(self._client.StartRun(control_pb2.StartRunRequest(fab=fab)).run_id)

    @_translated()
    def stop_runs(self) -> None:
        for run, about in self._client.ListRuns(control_pb2.ListRunsRequest()).run_dict.items():
            if about.status.status != "finished":
                self._client.StopRun(control_pb2.StopRunRequest(run_id=run))


class ServerRun(_Link):
    """The ServerApp's side of a run. Only who knows the SuperLink's `secret` can take it up."""

    def __init__(self, address: str, ca: str, secret: bytes, run: int) -> None:
        guard = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        request = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        with _translated(), _client(RuntimeHttpClient, address, ca, guard) as executor:
            taken = executor.AcquireTask(request)
            if taken.task.run_id != run:
                raise LinkError("someone else has submitted a run")
            token = RuntimeTokenHttpInterceptor(taken.token)
            super().__init__(_client(RuntimeHttpClient, address, ca, token))
            self._client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        self._run = run
        TaskIdentity.run_id, TaskIdentity.task_id = run, taken.task.task_id
        TaskIdentity.node_id = _SUPERLINK.node_id
        heartbeat = runtime_pb2.SendTaskHeartbeatRequest()
        self._keep_alive(lambda: self._client.SendTaskHeartbeat(heartbeat))

    @_translated()
    def online(self) -> dict[str, Presence]:
        """By public key."""
        nodes = self._client.GetNodes(runtime_pb2.GetNodesRequest()).nodes
        return {_key_of(node): Presence(node.node_id, node.last_activated_at) for node in nodes}

    @_translated()
    def send(self, message: Message) -> str:
        request = runtime_pb2.PushAppMessagesRequest
        return self._push(message, lambda **kw: self._client.PushMessages(request(**kw)))

    def reply_to(self, message: str, still_coming: Callable[[], bool]) -> Message | bool:
        """False while it is awaited, and True if it will never come."""
        with _translated():
            request = runtime_pb2.PullAppMessagesRequest(message_ids=[message])
            answer = self._client.PullMessages(request)
        for head, tree in zip(answer.messages_list, answer.message_object_trees, strict=True):
            if head.metadata.reply_to_message_id == message:
                try:
                    with _translated():
                        reply = self._pull(self._run, tree, still_coming)
                except (LinkError, ValueError, KeyError, TypeError):  # cut short, or malformed
                    return True
                return reply.has_error() or reply
        return False

    def close(self) -> None:
        self._silence.set()
        with contextlib.suppress(LinkError), _translated():
            self._client.PushTaskOutput(runtime_pb2.PushTaskOutputRequest(sub_status="completed"))


def _key_of(node: Any) -> str:
    return public_text(bytes_to_public_key(node.public_key))
