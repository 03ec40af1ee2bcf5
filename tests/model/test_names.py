import pytest

from sampler.model.names import demangle, short_name


@pytest.mark.parametrize(
    ("full", "short"),
    [
        ("copy(float*, float const*, int)", "copy"),
        ("void a::b::gemm<float, a::Tile<4, 8> >(float*, void (*)(int))", "gemm"),
        ("void (anonymous namespace)::fill<int>(int*)", "fill"),
        ("(anonymous namespace)::fill(int*)", "fill"),
        ("void a::<unnamed>::fill<(int)4, (bool)1>(T1 *)", "fill"),
        ("<unnamed>::fill(int *)", "fill"),
        ("void unnamed>::fill<float>(T1 *)", "fill"),
        ("void each<a::unnamed>::Add<int>>(T1)", "each"),
        ("void _GLOBAL__N__12_k_cu::fill<int=4, bool=1>(int*) [117]", "fill"),
        ("std::enable_if<!T7, void>::type inner::gemv<int, float>(T13)", "gemv"),
        ("std::enable_if<((3)>(2)), void>::type pick<(1)<(2)>(int)", "pick"),
        ("std::enable_if<(N < 2), void>::type pick<3>(int)", "pick"),
        ("decltype ({parm#1}->x) get<P>(P)", "get"),
        ("unsigned int const* a::find<int>(int)", "find"),
        ("void each<f(T&)::{lambda()#1}::operator()() const::{lambda(float)#2}>(int)", "each"),
        ("void each<f(T &)::[lambda() (instance 1)]::operator ()() const>(int, T2)", "each"),
        ("void each<&(bool operator< <int>(A, A)), &A::operator>>>(int)", "each"),
        ("main::{lambda(int)#1}::operator()(int) const", "operator()"),
        ("main::[lambda(int) (instance 1)]::operator ()(int) const", "operator()"),
        ("bool a::operator< <int>(A, A)", "operator<"),
        ("a::operator<<(A&, int)", "operator<<"),
        ("void operator_norm<2>(float*)", "operator_norm"),
        ("outer(int)::Local::run(float*)", "run"),
        ("__main__::add[abi:v1][abi:cw51](Array<float, 1, C, mutable, aligned>)", "add"),
        ("cudapy::__main__::add$241(Array<float, int=1>)", "add$241"),
        ("step(int) [clone .constprop.0]", "step"),
        ("void a::reduce<512, a::Op<float, a::Mea...", "reduce"),
        ("a::reduce", "reduce"),
        ("noyau_é(int)", "noyau_é"),
    ],
)
def test_short_name_keeps_only_the_function(full, short):
    assert short_name(full) == short


@pytest.mark.parametrize(
    "name",
    ["", "saxpy", "triton_poi_fused_add_0", "main_42_gpu", "[CUDA memcpy HtoD]", "my step (2)"],
)
def test_other_names_are_unchanged(name):
    assert short_name(name) == name
    assert demangle(name) == name


def test_demangle():
    assert demangle("_Z4copyPfPKfi") == "copy(float*, float const*, int)"
    assert short_name(demangle("_ZN12_GLOBAL__N_14fillIiEEvPT_")) == "fill"


@pytest.mark.parametrize("name", ["f", "i", "_Z", "_Zebra", "_Z1fv\0x", "_Z1\udc80v"])
def test_demangle_leaves_what_only_resembles_a_mangled_name(name):
    assert demangle(name) == name
