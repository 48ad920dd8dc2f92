"""The normaliser log: a Valkey or Redis list for each choice, of `log_z,log_z_temperature,entropy` for each token."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from logitsmith import defaults
from logitsmith.telemetry.records import UNKNOWN, DetailedUpdate, Trace, Update, trace_of
from logitsmith.telemetry.target import key_of

if TYPE_CHECKING:
    from valkey import Valkey

_MAX_TTL_SECONDS = 2**31 - 1
_SOCKET_SECONDS = 5.0
# The server checks `maxmemory` only as a script starts, so this bounds how far one call can take it past the limit.
_RECORDS_PER_CALL = 1000

# A script with no header skips the check of `maxmemory` if its first write, such as a DEL, needs no memory.
_HEADER = "#!lua"
# A list has no positions of its own, so each append is made conditional on the length, atomically. ARGV is the expiry,
# then for each key the items to keep and the new ones. A script that fails is not undone, so the first EXPIRE is there
# to fail before a list is made, if an ACL forbids the command.
_APPEND = """
local results = {}
for i, key in ipairs(KEYS) do
  local kept, kind = tonumber(ARGV[2 * i]), redis.call('TYPE', key).ok
  if kind ~= 'list' and kind ~= 'none' then
    results[i] = 1
  elseif redis.call('LLEN', key) < kept then
    results[i] = 2
  else
    redis.call('EXPIRE', key, ARGV[1])
    if kept == 0 then redis.call('DEL', key) else redis.call('LTRIM', key, 0, kept - 1) end
    local items = {}
    for item in string.gmatch(ARGV[2 * i + 1], '%S+') do items[#items + 1] = item end
    if #items > 0 then redis.call('RPUSH', key, unpack(items)) end
    redis.call('EXPIRE', key, ARGV[1])
    results[i] = 0
  end
end
return results
"""
_FORBIDDEN = 3
_REFUSALS = {
    1: "its key holds something other than a list",
    2: "its list is shorter than it was",
    _FORBIDDEN: "the ACL does not allow its key",
}


class _Append(NamedTuple):
    """An update, or a part of a long one."""

    update: int  # its place in the batch
    key: str
    kept: int
    items: list[str]


class ValkeySink:
    """Keeps each list under `prefix` + `req_id` for `ttl` seconds after its last write. It connects on first use."""

    def __init__(self, url: str, *, prefix: str = defaults.VALKEY_PREFIX, ttl: int = defaults.VALKEY_TTL) -> None:
        if not isinstance(ttl, int) or not 1 <= ttl <= _MAX_TTL_SECONDS:
            raise ValueError(f"ttl: must be a whole number of seconds from 1 to {_MAX_TTL_SECONDS}, got {ttl!r}")
        self._client, self._prefix, self._ttl = _client(url), prefix, ttl
        self._script = self._client.register_script(_HEADER + _APPEND)
        self._connected = False

    def __str__(self) -> str:
        options = {"host": "localhost", "port": 6379} | self._client.connection_pool.connection_kwargs
        return "Valkey at " + str(options.get("path") or f"{options['host']}:{options['port']}")  # never the password

    def write(self, updates: Sequence[Update]) -> dict[int, str]:
        detailed = cast(Sequence[DetailedUpdate], updates)
        refused = {i: "a newer request has its req_id" for i, update in enumerate(detailed) if update.superseded}
        sent = {i: update for i, update in enumerate(detailed) if i not in refused}
        if not self._connected:  # first, since a backlog would be formatted again for every failed attempt
            self.close()  # after a failover the old connection leads to a replica
            self._client.ping()
        self._connected = False
        for appends in _calls(sent, self._prefix):
            results = zip(appends, self._send(appends), strict=True)
            refused = {append.update: _REFUSALS[result] for append, result in results if result} | refused
        self._connected = True
        return refused

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _send(self, appends: list[_Append]) -> Any:
        """For each append, 0 or its key in `_REFUSALS`."""
        from valkey.exceptions import NoPermissionError, ResponseError

        arguments = [argument for append in appends for argument in (str(append.kept), " ".join(append.items))]
        try:
            return self._script([append.key for append in appends], [str(self._ttl), *arguments])
        except NoPermissionError as error:
            if "permissions to access" not in str(error):  # a command is forbidden, not a key
                raise
            # One forbidden key fails the whole call, and must not lose the records of other requests.
            return [_FORBIDDEN] if len(appends) == 1 else [self._send([append])[0] for append in appends]
        except ResponseError as error:
            if "unexpected symbol near '#'" not in str(error):
                raise
            self._script = self._client.register_script(_APPEND)  # Redis before version 7 knows no header
            return self._send(appends)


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


def _calls(updates: Mapping[int, DetailedUpdate], prefix: str) -> Iterator[list[_Append]]:
    """The appends for each call of the script. Items are formatted only once the calls before them have been made."""
    appends: list[_Append] = []
    size = 0
    for index, update in updates.items():
        key = prefix + key_of(update.records.req_id, update.records.choice)
        for first in range(0, max(len(update.records), 1), _RECORDS_PER_CALL):
            items = _items(update, slice(first, first + _RECORDS_PER_CALL))
            if size + len(items) > _RECORDS_PER_CALL:
                yield appends
                appends, size = [], 0
            appends.append(_Append(index, key, update.kept + first, items))
            size += len(items)
    if appends:
        yield appends


def _items(update: DetailedUpdate, part: slice) -> list[str]:
    records = update.records
    log_z, log_z_temperature, entropy = (
        column[part].tolist() for column in (records.log_z, records.log_z_temperature, records.entropy)
    )
    if "normalization_constants" not in update.flags:
        log_z = log_z_temperature = [0.0] * len(log_z)
    if "entropy" not in update.flags:
        entropy = [0.0] * len(entropy)
    return list(map("{!r},{!r},{!r}".format, log_z, log_z_temperature, entropy))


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
        if issubclass(pool.connection_class, valkey.SSLConnection):
            # By default valkey-py takes any trusted certificate, whatever host it names.
            options = pool.connection_kwargs
            options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
        pool.connection_class(**pool.connection_kwargs)  # finds an unknown option now, without connecting
    except (ValueError, TypeError, valkey.ValkeyError) as error:
        # The parser's message may quote part of a password, which it has taken for a port, an address or an option.
        cause = "check its port and options, and percent-encode its password" if "@" in url else error
        raise ValueError(f"the Valkey URL must look like valkey://HOST:6379/0: {cause}") from None
    return valkey.Valkey(connection_pool=pool)
