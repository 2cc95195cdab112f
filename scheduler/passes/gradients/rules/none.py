"""The ops that have no rule, and why. One whose outputs are all discrete need not be here."""

from scheduler.passes.gradients.registry import declare_flat, refuse

declare_flat("Ceil Floor FloorDiv OnesLike Range Rint Round StopGradient TruncateDiv ZerosLike")
declare_flat(
    """Const Equal Greater GreaterEqual Less LessEqual LogicalAnd LogicalNot LogicalOr NotEqual
    RaggedRange Rank Shape Size"""
)

refuse(
    "PythonOp AsyncPythonOp",
    "Write it in NumPy that can be traced, or call it outside the differentiated function and "
    "pass its result in.",
)
refuse("PreventGradient", "The graph forbids one here. Use StopGradient to make it zero instead.")
refuse(
    """Enter Exit Frame Merge NextIteration RefEnter RefExit RefMerge RefNextIteration RefSwitch
    Switch""",
    "It is TensorFlow 1's control flow. Export the model with If and While, as "
    "tf.compat.v1.enable_control_flow_v2() does.",
)
refuse(
    """StackPopV2 StackPushV2 TensorArrayConcatV3 TensorArrayGatherV3 TensorArrayGradV3
    TensorArrayGradWithShape TensorArrayReadV3 TensorArrayScatterV3 TensorArraySplitV3
    TensorArrayWriteV3""",
    "Export the model with TensorLists, as tf.compat.v1.enable_control_flow_v2() does.",
)
refuse(
    """ApplyAdaMax ApplyAdadelta ApplyAdagrad ApplyAdagradV2 ApplyAdam ApplyCenteredRMSProp
    ApplyFtrl ApplyFtrlV2 ApplyGradientDescent ApplyMomentum ApplyProximalAdagrad
    ApplyProximalGradientDescent ApplyRMSProp Assign AssignAdd AssignSub DestroyTemporaryVariable
    RefIdentity ScatterAdd ScatterDiv ScatterMax ScatterMin ScatterMul ScatterNdAdd ScatterNdMax
    ScatterNdMin ScatterNdSub ScatterNdUpdate ScatterSub ScatterUpdate SparseApplyAdadelta
    SparseApplyAdagrad SparseApplyAdagradV2 SparseApplyCenteredRMSProp SparseApplyFtrl
    SparseApplyFtrlV2 SparseApplyMomentum SparseApplyProximalAdagrad
    SparseApplyProximalGradientDescent SparseApplyRMSProp StridedSliceAssign""",
    "It gives a reference variable. Use the value that is assigned, and not the variable.",
)
refuse(
    "ListDiff Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2",
    "Gather the elements by their indices instead.",
)
refuse("TensorListConcatLists", "Stack the lists, and concatenate the tensors.")
refuse(
    """Bincount DenseBincount DenseCountSparseOutput RaggedBincount RaggedCountSparseOutput
    SparseBincount SparseCountSparseOutput""",
    "Add the weights up with UnsortedSegmentSum instead.",
)
refuse(
    "RandomGamma StatelessRandomGammaV2 StatelessRandomGammaV3",
    "Put a StopGradient on its shape parameter.",
)
refuse("SparseMatMul", "Its matrices are dense, so use MatMul.")
refuse("Bitcast", "Use Cast to change a number's type.")
refuse(
    """DecodeCSV LookupTableFind LookupTableFindV2 ParseExample ParseExampleV2 ParseSequenceExample
    ParseSequenceExampleV2 ParseSingleExample ParseSingleSequenceExample""",
    "Give it a constant for a default, and put the varying one in afterwards with a Select.",
)
refuse(
    """DeserializeSparse RaggedFillEmptyRowsGrad RaggedTensorFromVariant RaggedTensorToVariant
    SerializeManySparse SerializeSparse SparseAdd
    SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul SparseFillEmptyRowsGrad
    SparseReduceMax SparseReduceMaxSparse SparseReduceSum SparseReduceSumSparse
    SparseSegmentMeanGrad SparseSegmentMeanGradV2 SparseSegmentSqrtNGrad SparseSegmentSqrtNGradV2
    SparseSegmentSumGrad SparseSegmentSumGradV2 SparseSoftmax SparseSparseMaximum
    SparseSparseMinimum""",
    "Make the tensors dense first.",
)
refuse(
    """FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
    QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3
    QuantizeAndDequantizeV4""",
    "For a straight-through one, write x + StopGradient(quantized - x).",
)
refuse(
    """BatchCholesky BatchFFT BatchFFT2D BatchFFT3D BatchIFFT BatchIFFT2D BatchIFFT3D
    BatchMatrixDeterminant BatchMatrixInverse BatchMatrixSolve BatchMatrixTriangularSolve""",
    "It is obsolete. Use the op of the same name without 'Batch'.",
)
refuse("BatchNormWithGlobalNormalization", "It is obsolete. Use FusedBatchNormV3.")
refuse(
    """AdjustContrastv2 AdjustHue AdjustSaturation AudioSpectrogram BatchMatrixSolveLs
    BatchSelfAdjointEigV2 BatchSvd BlockLSTM BlockLSTMV2 CTCBeamSearchDecoder CTCGreedyDecoder
    CTCLoss CombinedNonMaxSuppression Conv CumulativeLogsumexp DrawBoundingBoxes DrawBoundingBoxesV2
    EditDistance Eig ExtractGlimpse ExtractGlimpseV2 GRUBlockCell HSVToRGB
    ImageProjectiveTransformV2 ImageProjectiveTransformV3 LSTMBlockCell Lu MatrixLogarithm
    MatrixSolveLs MatrixSquareRoot Mfcc NonMaxSuppressionV5 RGBToHSV TridiagonalMatMul
    TridiagonalSolve""",
    "Write it with simpler ops, or give it a function in the library's gradient table.",
)
refuse(
    """XlaDynamicSlice XlaDynamicUpdateSlice XlaEinsum XlaKeyValueSort XlaOptimizationBarrier XlaPad
    XlaSharding XlaSort""",
    "Use TensorFlow's own op for that, such as Slice, Einsum or Pad.",
)
refuse(
    """CropAndResizeGradBoxes CropAndResizeGradImage Dilation2DBackpropFilter
    Dilation2DBackpropInput FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVarsGradient
    FakeQuantWithMinMaxVarsPerChannelGradient MaxPoolGradWithArgmax QuantizeAndDequantizeV4Grad
    ScaleAndTranslateGrad""",
    "It is itself a gradient, of an op that has only a first derivative.",
)
refuse(
    """Dequantize QuantizeDownAndShrinkRange QuantizeV2 QuantizedAdd QuantizedAvgPool
    QuantizedBiasAdd QuantizedConcat QuantizedConv2D QuantizedMatMul QuantizedMaxPool QuantizedMul
    QuantizedRelu QuantizedRelu6 QuantizedReshape RequantizationRange Requantize
    UniformDequantize""",
    "Differentiate the model as it was before it was quantized.",
)
refuse("RandomShuffle StatelessShuffle", "Shuffle indices instead, and gather by them.")
refuse("TFText>RoundRobinTrim", "Trim indices instead, and gather by them.")
