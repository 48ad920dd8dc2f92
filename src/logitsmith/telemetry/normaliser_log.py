"""The normaliser log: a Valkey or Redis list for each choice, of `log_z,log_z_temperature,entropy` for each token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from logitsmith import defaults
from logitsmith.telemetry.records import UNKNOWN, DetailedUpdate, Trace, Update, trace_of
from logitsmith.telemetry.target import key_of

if TYPE_CHECKING:
    from valkey import Valkey

_MAX_TTL_SECONDS = 2**31 - 1
_SOCKET_SECONDS = 5.0

# A list has no positions of its own, so each append is made conditional on the length, atomically. One call serves a
# whole batch. ARGV is the expiry, then for each key the items to keep and the new ones.
_APPEND = """
local results = {}
for i, key in ipairs(KEYS) do
  local kept, kind = tonumber(ARGV[2 * i]), redis.call('TYPE', key).ok
  if kind ~= 'list' and kind ~= 'none' then
    results[i] = 1
  elseif redis.call('LLEN', key) < kept then
    results[i] = 2
  else
    if kept == 0 then redis.call('DEL', key) else redis.call('LTRIM', key, 0, kept - 1) end
    local items = {}
    for item in string.gmatch(ARGV[2 * i + 1], '%S+') do items[#items + 1] = item end
    for first = 1, #items, 1000 do
      redis.call('RPUSH', key, unpack(items, first, math.min(first + 999, #items)))
    end
    redis.call('EXPIRE', key, ARGV[1])
    results[i] = 0
  end
end
return results
"""
_REFUSALS = {1: "its key holds something other than a list", 2: "its list is shorter than it was"}


class ValkeySink:
    """Keeps each list under `prefix` + `req_id` for `ttl` seconds after its last write. It connects on first use."""

    def __init__(self, url: str, *, prefix: str = defaults.VALKEY_PREFIX, ttl: int = defaults.VALKEY_TTL) -> None:
        if not isinstance(ttl, int) or not 1 <= ttl <= _MAX_TTL_SECONDS:
            raise ValueError(f"ttl: must be a whole number of seconds from 1 to {_MAX_TTL_SECONDS}, got {ttl!r}")
        self._client, self._prefix, self._ttl = _client(url), prefix, ttl
        self._append = self._client.register_script(_APPEND)
        self._connected = False

    def __str__(self) -> str:
        options = {"host": "localhost", "port": 6379} | self._client.connection_pool.connection_kwargs
        return "Valkey at " + str(options.get("path") or f"{options['host']}:{options['port']}")  # never the password

    def write(self, updates: Sequence[Update]) -> dict[int, str]:
        detailed = cast(Sequence[DetailedUpdate], updates)
        refused = {i: "a newer request has its req_id" for i, update in enumerate(detailed) if update.superseded}
        sent = {i: update for i, update in enumerate(detailed) if i not in refused}
        results = self._send(list(sent.values()))
        return refused | {i: _REFUSALS[result] for i, result in zip(sent, results, strict=True) if result}

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _send(self, updates: list[DetailedUpdate]) -> Any:
        if not self._connected:  # first, since a backlog would be formatted again for every failed attempt
            self.close()  # after a failover the old connection leads to a replica
            self._client.ping()
        self._connected = False
        keys = [self._prefix + key_of(update.records.req_id, update.records.choice) for update in updates]
        arguments = [argument for update in updates for argument in (str(update.kept), _items(update))]
        results = self._append(keys, [str(self._ttl), *arguments])
        self._connected = True
        return results


def read_valkey(
    url: str, req_id: str, *, choice: int = 0, prefix: str = defaults.VALKEY_PREFIX, delete: bool = False
) -> Trace:
    """One choice's list, which is empty if there is none. The format holds no token ids, logits or first position."""
    client, key = _client(url), prefix + key_of(str(req_id), choice)
    try:
        items: Any = client.lrange(key, 0, -1)
        rows = np.array([_row(key, item) for item in items], np.float64)
        if delete:
            client.delete(key)
    finally:
        client.connection_pool.disconnect()
    return trace_of(str(req_id), choice, 0, rows)


def _items(update: DetailedUpdate) -> str:
    records, off = update.records, [0.0] * len(update.records)
    normalisers = "normalization_constants" in update.flags
    columns = (records.log_z.tolist(), records.log_z_temperature.tolist()) if normalisers else (off, off)
    entropy = records.entropy.tolist() if "entropy" in update.flags else off
    return " ".join(map("{!r},{!r},{!r}".format, *columns, entropy))


def _row(key: str, item: Any) -> tuple[float, ...]:
    try:
        log_z, log_z_temperature, entropy = map(float, (item.decode() if isinstance(item, bytes) else item).split(","))
    except ValueError:
        raise ValueError(f"{key!r} is not a normaliser log: it holds {item[:60]!r}") from None
    return UNKNOWN, np.nan, entropy, log_z, log_z_temperature


def _client(url: str) -> "Valkey":
    try:
        import valkey
    except ImportError:
        raise ImportError("Valkey telemetry needs the `valkey` extra: pip install valkey") from None
    try:
        pools: Any = valkey.ConnectionPool
        pool = pools.from_url(url, socket_timeout=_SOCKET_SECONDS)
        pool.connection_class(**pool.connection_kwargs)  # finds an unknown option now, without connecting
    except (ValueError, TypeError, valkey.ValkeyError) as error:
        # The parser's message may quote part of a password, which it has taken for a port, an address or an option.
        cause = "check its port and options, and percent-encode its password" if "@" in url else error
        raise ValueError(f"the Valkey URL must look like valkey://HOST:6379/0: {cause}") from None
    return valkey.Valkey(connection_pool=pool)
