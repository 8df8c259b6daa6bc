"""Applies ``--cfg-options``, and finds misspelled keys, there or in a config file.

Nothing would read such a key, so the run would go on without what it sets.
"""

import ast
import difflib
import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mmengine.config import ConfigDict, DictAction
from mmengine.registry import Registry
from mmengine.utils import import_modules_from_strings

from mmclad import registry
from mmclad.config.schema import DetectionSections, Settings, StreamSections
from mmclad.errors import InputError, as_input_error, suggestion

# The top-level keys that mmclad reads or hands to MMEngine. Any other is a helper variable.
KNOWN_KEYS = frozenset(
    (
        *Settings.model_fields,
        *DetectionSections.model_fields,
        *StreamSections.model_fields,
        'default_scope',
        'env_cfg',
        'log_processor',
    )
)
KeyPath = tuple[Any, ...]
_SIMILARITY = 0.82
_PROPOSALS = {'nms', 'nms_pre', 'max_per_img', 'min_bbox_size', 'score_thr'}
_TARGETS = {'assigner', 'sampler', 'allowed_border', 'pos_weight', 'loss_weight', 'debug'}
_STAGES = {'rpn', 'rpn_proposal', 'rcnn'}
# MMEngine and MMDetection look these keys up by hand, and pass over any other. They are listed by the key above them.
HAND_READ_KEYS = dict(
    optim_wrapper={'optimizer', 'constructor', 'paramwise_cfg', 'clip_grad', 'accumulative_counts'},
    paramwise_cfg={
        'custom_keys',
        'bias_lr_mult',
        'bias_decay_mult',
        'norm_decay_mult',
        'dwconv_decay_mult',
        'flat_decay_mult',
        'dcn_offset_lr_mult',
        'bypass_duplicate',
    },
    clip_grad={'type', 'max_norm', 'norm_type', 'clip_value', 'error_if_nonfinite', 'foreach'},
    init_cfg={'type', 'checkpoint', 'prefix'},
    custom_imports={'imports', 'allow_failed_imports'},
    env_cfg={'cudnn_benchmark', 'mp_cfg', 'dist_cfg', 'resource_limit'},
    **dict.fromkeys(('train_cfg', 'test_cfg', *_STAGES), _STAGES | _PROPOSALS | _TARGETS),
)
_MULTIPLIERS = {'lr_mult', 'decay_mult'}
# What stock MMDetection configs have that looks like one of our keys.
_STOCK_KEYS = {'val_dataloader', 'val_pipeline', 'tta_pipeline', 'evaluator', 'test_evaluator', 'val_evaluator'}

# Mappings whose keys the user chooses.
_OPEN_MAPPINGS = {'custom_keys', 'init_kwargs', 'model_args'}


def parse_options(pairs: Sequence[str]) -> dict[str, Any]:
    """Turn ``KEY=VALUE`` words into dotted keys and their values."""
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition('=')
        if not equals or not key:
            raise InputError(f'--cfg-options takes KEY=VALUE, and got "{pair}".')
        with as_input_error(f'--cfg-options {pair}'):
            options[key.strip()] = _parse_value(text.strip())
    return options


def apply_options(config: ConfigDict, options: Mapping[str, Any]) -> None:
    """Set dotted keys in place. A key must exist already, or be an argument of the `type` beside it."""
    # Types go first, so that a new type's arguments are known.
    for dotted in sorted(options, key=lambda dotted: not dotted.endswith('.type')):
        _set(config, dotted, options[dotted])


def misspelled_keys(config: Mapping[str, Any], source: str) -> Iterator[tuple[KeyPath, str]]:
    """Each key that nothing reads and that is close to a real one, with that one. ``source`` is the files' text."""
    read = {key: value for key, value in config.items() if key in KNOWN_KEYS}
    for key, value in config.items():
        if (meant := meant_key(key, KNOWN_KEYS)) and not _is_used(key, value, source, read):
            yield (key,), meant
    for path, _ in entries({key: read[key] for key in read.keys() - {'scenario', 'stream', 'train_cfg'}}):
        *above, key = (part for part in path if isinstance(part, str))
        known = _MULTIPLIERS if above[-2:-1] == ['custom_keys'] else HAND_READ_KEYS.get(above[-1]) if above else None
        if known and isinstance(path[-1], str) and (meant := meant_key(key, known)):
            yield path, meant


def meant_key(key: str, known: Collection[str]) -> str | None:
    """The known key that an unknown one is a slip of, if any."""
    if key in known or key in _STOCK_KEYS or key.startswith('_'):
        return None
    word = key.casefold()
    for name in sorted(known):
        if len(word) == len(name) and (sorted(word) == sorted(name) or sum(map(str.__ne__, word, name)) <= 1):
            return name
    # A name such as train_pipeline_2 extends a key on purpose.
    others = [name for name in known if not (word.startswith(f'{name}_') or word.endswith(f'_{name}'))]
    return next(iter(difflib.get_close_matches(word, others, n=1, cutoff=_SIMILARITY)), None)


@contextmanager
def suggesting_arguments(config: ConfigDict) -> Iterator[None]:
    """Where a part refuses an argument that it does not take, add the nearest one that it does."""
    try:
        yield
    except InputError as error:
        if found := re.search(r"unexpected keyword argument '(\w+)'|(\w+)\s+Unexpected keyword argument", str(error)):
            key = found[1] or found[2]
            for path, node in entries(config):
                if isinstance(node, dict) and key in node and key not in (known := _arguments(node, config) or {key}):
                    place = '.'.join(map(str, path))
                    error.args = (f'{place}: {node["type"]} takes no "{key}". {suggestion(key, known)}',)
                    break
        raise


def import_components(config: ConfigDict) -> None:
    """Import the modules that register a config's parts."""
    with as_input_error('custom_imports'):
        import_modules_from_strings(**config.custom_imports)


def literal_value(node: ast.AST) -> Any:
    """As ``ast.literal_eval``, but a mapping may also be ``dict(key=value)`` or ``dict({'some key': value})``."""
    return ast.literal_eval(_DictCallsAsLiterals().visit(node))


def entries(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value within a config at any depth, with the keys and indices that lead to it."""
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list | tuple) else ()
    for key, child in children:
        yield (*path, key), child
        yield from entries(child, (*path, key))


def _parse_value(text: str) -> Any:
    try:
        return literal_value(ast.parse(text, mode='eval'))
    except (ValueError, SyntaxError):
        # MMEngine's parser reads bare words, as in [night,city], but would drop the space of "city street".
        return _restore_spaces(DictAction._parse_iterable(re.sub(r'(?<=[^\s,\[(]) +(?=[^\s,\])])', '\0', text)))


def _restore_spaces(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_restore_spaces, value))
    return value.replace('\0', ' ') if isinstance(value, str) else value


def _set(config: ConfigDict, dotted: str, value: Any) -> None:
    path = dotted.split('.')
    node: Any = config
    is_open = False
    for depth, name in enumerate(path):
        key: int | str = name
        place = '.'.join(path[:depth]) or 'the config'
        if isinstance(node, list):
            if not name.isdigit() or int(name) >= len(node):
                raise InputError(f'--cfg-options {dotted}: {place} is a list of {len(node)}, so give an index in it.')
            key = int(name)
        elif not isinstance(node, dict):
            raise InputError(f'--cfg-options {dotted}: {place} is the value {node!r}, and has no keys.')
        elif depth == 0 and name not in KNOWN_KEYS and (meant := meant_key(name, KNOWN_KEYS)):
            # Even if the file has such a helper variable, setting it now changes nothing.
            raise InputError(f'--cfg-options {dotted}: nothing reads "{name}". Did you mean "{meant}"?')
        elif name not in node and not is_open:
            known = {*node, *(HAND_READ_KEYS.get(path[depth - 1], ()) if depth else KNOWN_KEYS)}
            if name not in known and name not in (known := known | _arguments(node, config)):
                raise InputError(f'--cfg-options {dotted}: {place} has no key "{name}". {suggestion(name, known)}')

        if depth == len(path) - 1:
            node[key] = ConfigDict(value=value).value
            return
        # What is new here is checked later: by the schema, or by the component that is built from it.
        is_open = is_open or name in _OPEN_MAPPINGS or (depth == 0 and name in Settings.model_fields)
        child = node[key] if isinstance(key, int) else node.get(key)
        if child is None:
            node[key] = ConfigDict()
            is_open = is_open or name not in HAND_READ_KEYS
        elif isinstance(child, tuple):
            node[key] = list(child)
        node = node[key]


def _arguments(node: Mapping[str, Any], config: ConfigDict) -> set[str]:
    """The arguments that the class named by ``node['type']`` takes, its parents' too."""
    if not isinstance(node.get('type'), str):
        return set()
    import mmdet.registry

    import_components(config)
    registries = [
        part for part in (*vars(mmdet.registry).values(), *vars(registry).values()) if isinstance(part, Registry)
    ]
    # What `build_iter_from_epoch` adds to a scheduler's arguments.
    names = {'convert_to_iter_based'} if node['type'].endswith(('LR', 'Momentum', 'ParamScheduler')) else set()
    for found in filter(inspect.isclass, (each.get(node['type']) for each in registries)):
        for cls in found.__mro__:
            names.update(inspect.signature(vars(cls).get('__init__', object.__init__)).parameters)
    return names - {'self', 'args', 'kwargs'}


def _is_used(name: str, value: Any, source: str, read: Mapping[str, Any]) -> bool:
    """Whether a variable is a helper: some line reads it, or a real key holds its value."""
    code = re.sub(r"""#.*|(['"]).*?\1""", '', source)
    is_read = re.search(rf'(?:(?<=_base_\.)|(?<![\w./-])){re.escape(name)}\b(?!\s*=[^=])', code)
    return bool(is_read) or (
        bool(value) and isinstance(value, dict | list) and any(value == v for _, v in entries(read))
    )


class _DictCallsAsLiterals(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Name(id='dict'), args=[ast.Dict() as mapping], keywords=[]):
                return mapping
            case ast.Call(func=ast.Name(id='dict'), args=[], keywords=keywords) if all(key.arg for key in keywords):
                return ast.Dict([ast.Constant(key.arg) for key in keywords], [key.value for key in keywords])
        return node
