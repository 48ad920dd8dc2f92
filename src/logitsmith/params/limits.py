"""The bound on everything that a request can make large."""

MAX_CHOICES = 256
MAX_LOGPROBS = 1024
MAX_COUNT = 2**31 - 1  # token counts, windows and token ids
MAX_TOKEN_LIST = 2**21  # allow-lists and biases: past any real vocabulary

MAX_STOP_STRINGS = 256
MAX_BAD_WORDS = 4096
MAX_BANNED_PHRASES = 4096
MAX_MARKERS = 64  # DRY sequence breakers, thinking markers
MAX_PHRASE_LENGTH = 1024  # characters or tokens in one stop string, bad word, phrase or marker

MAX_SEARCH_SEQUENCES = 1024  # samples or particles
MAX_BEAM_WIDTH = 64
MAX_SEARCH_MOVES = 256
MAX_SEARCH_TOKENS = 2**20  # the sequences of one search, times `max_tokens`

MAX_GRAMMAR_BYTES = 256 * 1024  # a schema, regex, list of choices or grammar
MAX_CUSTOM_BYTES = 4 * 1024 * 1024  # each of `processors` and `extra_args`, as JSON
MAX_JSON_DEPTH = 64
MAX_REQ_ID_LENGTH = 256  # characters in the key of a request's telemetry
MAX_RECORD_BYTES = 1024  # what one processor keeps for one token, as JSON
MAX_CONFIDENCE_WINDOW = 2**15
MAX_LOOP_LENGTH = 2**14  # tokens in all the copies that `repetition_detection` looks for

PREPARE_SECONDS = 10.0
MAX_BODY_BYTES = 16 * 1024 * 1024
MAX_BODY_CONTAINERS = 2**18  # lists and objects, each of which Python's collector must walk
MAX_QUEUE = 1024
MAX_REPLY_LOGPROBS = 2**25  # top logprobs in one HTTP reply: tokens of all its choices, times `logprobs`
MAX_UNCUT_CONTEXTS = 16  # how many contexts long a prompt may be before `truncate_prompt_tokens`
