from aefs_rec.compatibility import diagnose


def advice(torch, fbgemm):
    return diagnose({"torch": torch, "fbgemm-gpu": fbgemm, "fbgemm-gpu-cpu": ""}, driver=True)


def test_torch_and_fbgemm_must_be_for_the_same_cuda():
    assert "for CUDA 12" in advice("2.13.0+cu126", "1.8.0")
    assert advice("2.13.0+cu126", "1.8.0+cu126") is None
    assert advice("2.13.0+cu130", "1.8.0") is None
