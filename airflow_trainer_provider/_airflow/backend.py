"""Opens the `Api` that an Airflow task means: a Kubernetes connection's, or this machine's."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_trainer_provider._airflow.importing import import_aside
from airflow_trainer_provider._airflow.settings import local_home, setting
from airflow_trainer_provider._airflow.supervisor import ask
from airflow_trainer_provider._cluster.api import Api
from airflow_trainer_provider.exceptions import InvalidInputError

if TYPE_CHECKING:
    from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook

    from airflow_trainer_provider._cluster.credentials import Credentials
    from airflow_trainer_provider._cluster.observer import Observer

_LINGER_SECONDS = 60.0
_LOCAL_MODULES = ("airflow_trainer_provider._local.api",)
_CLUSTER_MODULES = (
    "airflow_trainer_provider._cluster.client",
    "airflow.providers.cncf.kubernetes.hooks.kubernetes",
)


@dataclass(frozen=True)
class Backend:
    """Names where jobs run. It holds no secret, so it may be a trigger's argument."""

    kubernetes_conn_id: str | None = None
    local_home: str | None = None

    @classmethod
    def choose(cls, backend: str | None, kubernetes_conn_id: str | None) -> "Backend":
        match backend or setting("backend"):
            case "kubernetes":
                return cls(kubernetes_conn_id=kubernetes_conn_id)
            case "local":
                return cls(local_home=str(local_home()))
            case other:
                raise InvalidInputError(f'Unknown backend "{other}". Use "kubernetes" or "local".')

    async def connect(self) -> Api:
        await import_aside(*(_LOCAL_MODULES if self.local_home else _CLUSTER_MODULES))
        if self.local_home:
            from airflow_trainer_provider._local.api import LocalApi

            return LocalApi(Path(self.local_home))
        from airflow_trainer_provider._cluster.client import KubernetesApi

        return KubernetesApi(self._credentials)

    @asynccontextmanager
    async def shared_observer(self) -> AsyncIterator["Observer"]:
        """The one observer of this backend that all waiters on the running event loop share."""
        key = (asyncio.get_running_loop(), self)
        if key not in _shares:
            _shares[key] = _Share(self, on_close=lambda: _shares.pop(key))
        async with _shares[key].use() as observer:
            yield observer

    async def _credentials(self) -> "Credentials":
        # In two steps, so that a slow exec plugin keeps nobody from the supervisor.
        return await asyncio.to_thread(_log_in, await ask(_hook, self.kubernetes_conn_id))


def _hook(conn_id: str | None) -> "KubernetesHook":
    from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
    from kubernetes import client

    # A configuration of our own, since the client's default one is shared by every connection.
    hook = KubernetesHook(kubernetes_conn_id=conn_id, client_configuration=client.Configuration())
    _ = hook.conn_extras  # This fetches the connection, and the hook keeps it.
    return hook


def _log_in(hook: "KubernetesHook") -> "Credentials":
    from kubernetes import config

    from airflow_trainer_provider._cluster.credentials import from_configuration, pod_namespace

    configuration = hook.client_configuration
    hook.get_conn().close()
    namespace = hook.get_namespace()
    if hook.is_in_cluster:
        config.load_incluster_config(configuration)  # The hook loads these into the default one only.
        namespace = namespace or pod_namespace()
    return from_configuration(configuration, namespace)


class _Share:
    """Keeps an observer open while it has users and a little longer, so that it outlives any one trigger."""

    def __init__(self, backend: Backend, on_close: Callable[[], object]) -> None:
        self._on_close = on_close
        self._users = 0
        self._changed = asyncio.Event()
        self._opened = asyncio.create_task(backend.connect(), context=contextvars.Context())
        self._observer: Observer | None = None
        self._keeper = asyncio.create_task(self._keep(), context=contextvars.Context())

    @asynccontextmanager
    async def use(self) -> AsyncIterator["Observer"]:
        from airflow_trainer_provider._cluster.observer import Observer

        self._count(+1)
        try:
            api = await asyncio.shield(self._opened)
            self._observer = self._observer or Observer(api)
            yield self._observer
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        self._users += change
        self._changed.set()

    async def _idle(self) -> None:
        self._changed.clear()
        while self._users:
            await self._changed.wait()
            self._changed.clear()

    async def _keep(self) -> None:
        try:
            while True:
                await self._idle()
                try:
                    await asyncio.wait_for(self._changed.wait(), _LINGER_SECONDS)
                except TimeoutError:
                    if not self._users:
                        return
        finally:
            self._on_close()
            await self._idle()  # At shutdown, cancelled waiters still save their place.
            if self._observer:
                await self._observer.close()
                await self._observer.api.close()


_shares: dict[tuple[asyncio.AbstractEventLoop, Backend], _Share] = {}
