import re

import pytest

from mmclad.config.experiment import find_config, load_experiment
from mmclad.config.options import parse_options
from tools.results import PROVENANCE, ROOT, append_row, pages, read_rows, remade


@pytest.mark.parametrize('page', pages(), ids=lambda page: page.name)
def test_the_docs_tables_are_those_of_the_rows(page):
    text = page.read_text(encoding='utf-8')
    assert text == remade(text), 'run tools/results.py'


@pytest.mark.parametrize('path', sorted(ROOT.glob('results/*.csv')), ids=lambda path: path.name)
def test_every_row_says_how_it_was_measured(path):
    for row in read_rows(path):
        assert None not in (*row, *row.values()), 'a row is longer or shorter than the header'
        assert all(row[name] for name in PROVENANCE)
        assert re.fullmatch('[0-9a-f]{7,40}', row['commit'])
    for config in {
        name for row in read_rows(path) for name in re.findall(r'mmclad train ([\w/.]+/[\w.]+) ', row['command'])
    }:
        assert (ROOT / config).is_file() or find_config(config)


@pytest.mark.parametrize('path', sorted(ROOT.glob('ablations/bdd_mini_c_frozen/*.py')), ids=lambda path: path.stem)
def test_a_tuned_rival_has_the_settings_that_won_on_val(path):
    trials = [row for row in read_rows(ROOT / 'results' / 'classification_search.csv') if row['config'] == path.stem]
    winner = max(trials, key=lambda row: float(row['amca'] or 0))
    config = load_experiment(path).as_config()
    assert (config.model.frozen, config.model.input_size) == (winner['learns'] == 'head', int(winner['input_size']))
    assert not winner['lr'] or config.optim_wrapper.optimizer.lr == float(winner['lr'])
    for setting in winner['other'].split():
        index, key, value = re.fullmatch(r'methods\.(\d)\.(\w+)=(.*)', setting).groups()
        assert config.methods[int(index)][key] == float(value)


@pytest.mark.parametrize('name', ['d1', 'ewc', 'adapters'])
def test_a_config_of_the_testbed_has_the_setting_that_won_on_val(name):
    trials = [row for row in read_rows(ROOT / 'results' / 'night_search.csv') if row['config'] == name]
    winner = max(trials, key=lambda row: float(row['average']))
    options = parse_options(re.findall(r'methods\.\S+', winner['command']))
    assert len(trials) == 3
    assert options
    assert not load_experiment(f'bdd_night/{name}').differences(load_experiment(f'bdd_night/{name}', options))


def test_a_table_is_filtered_grouped_and_averaged(tmp_path):
    (tmp_path / 'results').mkdir()
    runs = [('a|b', 'test', 0, 1), ('c', 'test', 0, 7.04), ('a|b', 'test', 1, 4), ('a|b', 'val', 0, 90)]
    for run in runs:
        append_row(tmp_path / 'results' / 'x.csv', dict(zip(('name', 'split', 'seed', 'ap'), run, strict=True)))
    append_row(tmp_path / 'results' / 'x.csv', dict(name='d', split='test', note='a new column'))
    head = '<!-- results/x.csv where split=test by name: '
    head += '{name} | {seed} | {ap:each} | {ap:sd} | {ap:max} | {ap:count} -->\n'
    head += '| x |\n| --- |\n'
    body = '| a\\|b | 0, 1 | 2.5 (1.0, 4.0) | 2.5 ± 2.1 | 4.0 | 2 |\n| c | 0 | 7.0 | 7.0 | 7.0 | 1 |\n| d | | | | | |\n'
    assert remade(f'{head}| typed by hand |\n\nText.\n', tmp_path) == f'{head}{body}\nText.\n'
    with pytest.raises(ValueError, match='no table header'):
        remade(head.replace('-->\n', '-->\n\n'), tmp_path)
