from kernel_lens.testing import BackendSuite


class TestEvaluator(BackendSuite):
    backend = "evaluator"
