# City with labels, and then night from frames without any, as in bdd_mini/unlabelled.py.
_base_ = 'best.py'

scenario = dict(
    tasks=[
        _base_.scenario.tasks[0],
        dict(_base_.scenario.tasks[2], unlabelled=dict(footage='../night-pool/images', with_labels=False)),
    ]
)
methods = [*_base_.methods, dict(type='Restyle'), dict(type='MeanTeacher')]
