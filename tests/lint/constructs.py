"""The constructs of Python that a generated program is written with. `$n` makes a name unique."""

# Each runs the statements $a, $b and $c once, in that order. $shared lets a function set the variables.
BLOCKS = {
    "function": """
        def part$n():
            $shared
            $b
        $a
        part$n()
        $c
    """,
    "closure": """
        def make$n():
            $shared
            $a
            def inner():
                $shared
                $b
            return inner
        make$n()()
        $c
    """,
    "decorator": """
        def around$n(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                $shared
                $a
                result = function(*args, **kwargs)
                $c
                return result
            return wrapper
        @around$n
        def part$n():
            $shared
            $b
        part$n()
    """,
    "class as decorator": """
        class Around$n:
            def __init__(self, function):
                self.function = function
            def __call__(self):
                $shared
                $a
                self.function()
        @Around$n
        def part$n():
            $shared
            $b
        part$n()
        $c
    """,
    "manager from a generator": """
        @contextlib.contextmanager
        def around$n():
            $shared
            $a
            yield
            $c
        with around$n():
            $b
    """,
    "manager with finally": """
        @contextlib.contextmanager
        def around$n():
            $shared
            $a
            try:
                yield
            finally:
                $c
        with around$n():
            $b
    """,
    "manager as decorator": """
        @contextlib.contextmanager
        def around$n():
            $shared
            $a
            yield
            $c
        @around$n()
        def part$n():
            $shared
            $b
        part$n()
    """,
    "manager in a stack": """
        @contextlib.contextmanager
        def around$n():
            $shared
            $a
            yield
            $c
        with contextlib.ExitStack() as stack$n:
            stack$n.enter_context(around$n())
            $b
    """,
    "return from a generator's with": """
        class Part$n:
            @contextlib.contextmanager
            def around(self):
                $shared
                $a
                yield
                $c
            def run(self):
                $shared
                with self.around():
                    $b
                    return
        Part$n().run()
    """,
    "manager from a class": """
        class Around$n:
            def __enter__(self):
                $shared
                $a
            def __exit__(self, *error):
                $shared
                $c
        with Around$n():
            $b
    """,
    "return from a with": """
        class Around$n:
            def __enter__(self):
                return self
            def __exit__(self, *error):
                $shared
                $b
        def part$n():
            $shared
            with Around$n():
                $a
                return
        part$n()
        $c
    """,
    "unrelated with": """
        $a
        with io.StringIO() as log$n:
            $b
        $c
    """,
    "exit callback": """
        def later$n():
            $shared
            $c
        with contextlib.ExitStack() as stack$n:
            $a
            stack$n.callback(later$n)
            $b
    """,
    "suppress": """
        $a
        with contextlib.suppress(KeyError):
            $b
            raise KeyError
        $c
    """,
    "try, else, finally": """
        try:
            $a
        except KeyError:
            raise
        else:
            $b
        finally:
            $c
    """,
    "caught": """
        try:
            $a
            raise KeyError
        except KeyError:
            $b
        $c
    """,
    "caught from a call": """
        def part$n():
            $shared
            $a
            raise KeyError
        try:
            part$n()
        except KeyError:
            $b
        $c
    """,
    "return through finally": """
        def part$n():
            $shared
            try:
                $a
                return
            finally:
                $b
        part$n()
        $c
    """,
    "break through finally": """
        while True:
            try:
                $a
                break
            finally:
                $b
        $c
    """,
    "else of a loop": """
        for _ in [0]:
            $a
        else:
            $b
        $c
    """,
    "match on a call": """
        def part$n():
            $shared
            $a
            return len(batches)
        match part$n():
            case 0:
                raise ValueError
            case 1:
                raise ValueError
            case _:
                $b
        $c
    """,
    "match on alternatives": """
        $a
        match "fit":
            case "train" | "fit":
                $b
        $c
    """,
    "generator": """
        def once$n():
            $shared
            $a
            yield
            $c
        for _ in once$n():
            $b
    """,
    "generator made early": """
        def once$n():
            $shared
            $b
            yield
        pending$n = once$n()
        $a
        list(pending$n)
        $c
    """,
    "generator driven by hand": """
        def halves$n():
            $shared
            $a
            yield
            $c
        pending$n = halves$n()
        next(pending$n)
        $b
        next(pending$n, None)
    """,
    "dataclass": """
        @dataclasses.dataclass
        class Part$n:
            size: int = 1
            def __post_init__(self):
                $shared
                $a
            @property
            def done(self):
                $shared
                $c
        part$n = Part$n()
        $b
        part$n.done
    """,
    "list of functions": """
        def first$n():
            $shared
            $a
        def second$n():
            $shared
            $b
        [part() for part in (first$n, second$n)]
        $c
    """,
}

# Each runs $a, $b and $c once for each batch.
LOOPS = {
    "for": """
        for x, y in batches:
            $a
            $b
            $c
    """,
    "while": """
        left = list(batches)
        while left:
            x, y = left.pop(0)
            $a
            $b
            $c
    """,
    "generator": """
        def each_batch():
            $shared
            for x, y in batches:
                $a
                yield x, y
                $c
        for x, y in each_batch():
            $b
    """,
    "generator in enumerate": """
        def each_batch():
            $shared
            for x, y in batches:
                $a
                yield x
        source = each_batch()
        for number, _ in enumerate(source):
            $b
            $c
    """,
    "generator as an argument": """
        def each_batch():
            $shared
            for x, y in batches:
                $a
                yield x
        def train(source):
            $shared
            for _ in source:
                $b
                $c
        train(each_batch())
    """,
    "endless generator": """
        def each_batch():
            $shared
            while True:
                for x, y in batches:
                    $a
                    yield x
        for number, _ in enumerate(each_batch()):
            $b
            $c
            if number == 2:
                break
    """,
    "yield from": """
        def one_batch():
            $shared
            $a
            yield
            $c
        def each_batch():
            $shared
            for x, y in batches:
                yield from one_batch()
        for _ in each_batch():
            $b
    """,
    "iterable class": """
        class Batches:
            def __iter__(self):
                $shared
                for x, y in batches:
                    $a
                    yield x
        for _ in Batches():
            $b
            $c
    """,
    "generator expression": """
        def begin(batch):
            $shared
            x, y = batch
            $a
        for _ in (begin(batch) for batch in batches):
            $b
            $c
    """,
    "map": """
        def begin(batch):
            $shared
            x, y = batch
            $a
        for _ in map(begin, batches):
            $b
            $c
    """,
    "comprehension": """
        def train(batch):
            $shared
            x, y = batch
            $a
            $b
            $c
        [train(batch) for batch in batches]
    """,
}

# Each evaluates $value once. Its last line is an expression with the same result.
VALUES = {
    "lambda": "(lambda: $value)()",
    "default": """
        kept$n = $value
        def get$n(value=kept$n):
            return value
        kept$n = torch.zeros(1)
        get$n()
    """,
    "default of a lambda": """
        getters$n = [lambda value=each: value for each in [$value]]
        getters$n[0]()
    """,
    "late binding": """
        kept$n = torch.zeros(1)
        def get$n():
            return kept$n
        kept$n = $value
        get$n()
    """,
    "dataclass": """
        @dataclasses.dataclass
        class Box$n:
            spare: object
            value: object = None
        Box$n(torch.zeros(1), $value).value
    """,
    "replaced field": """
        @dataclasses.dataclass
        class Box$n:
            value: object
        dataclasses.replace(Box$n(torch.zeros(1)), value=$value).value
    """,
    "named tuple": """
        class Pair$n(typing.NamedTuple):
            spare: object
            value: object
        _, kept$n = Pair$n(torch.zeros(1), $value)
        kept$n
    """,
    "list comprehension": "[$value for _ in range(1)][0]",
    "dict comprehension": "{key: $value for key in ['only']}['only']",
    "generator expression": "next($value for _ in range(1))",
    "walrus": """
        kept$n = torch.zeros(1)
        [kept$n := each for each in [$value]]
        kept$n
    """,
    "map": "list(map(lambda _: $value, [0]))[0]",
    "map of two": "next(map(lambda spare, value: value, [torch.zeros(1)], [$value]))",
    "partial": "functools.partial(lambda spare, value: value, torch.zeros(1))($value)",
    "keyword over partial": "functools.partial(lambda value: value, value=torch.zeros(1))(value=$value)",
    "swap": """
        kept$n, spare$n = torch.zeros(1), $value
        kept$n, spare$n = spare$n, kept$n
        kept$n
    """,
    "star": """
        *_, kept$n = torch.zeros(1), torch.zeros(1), $value
        kept$n
    """,
    "capture": """
        kept$n = torch.zeros(1)
        match $value:
            case kept$n:
                pass
        kept$n
    """,
    "sequence pattern": """
        kept$n = torch.zeros(1)
        match 0, $value:
            case _, kept$n:
                pass
        kept$n
    """,
    "mapping pattern": """
        kept$n = torch.zeros(1)
        match {"value": $value}:
            case {"value": kept$n}:
                pass
        kept$n
    """,
    "return of a generator": """
        def inner$n():
            yield torch.zeros(1)
            return $value
        def outer$n():
            yield (yield from inner$n())
        list(outer$n())[-1]
    """,
    "target of a with": """
        with contextlib.nullcontext($value) as kept$n:
            pass
        kept$n
    """,
    "finally overrides": """
        def get$n():
            try:
                return torch.zeros(1)
            finally:
                return $value
        get$n()
    """,
}
