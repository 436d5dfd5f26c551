// swift-tools-version: 6.0
import PackageDescription

// Elsewhere than on a Mac, the package builds without its two adapters, and so needs nothing else.
#if os(macOS)
    let packages: [Package.Dependency] = [
        .package(url: "https://github.com/huggingface/swift-transformers", .upToNextMinor(from: "1.3.3"))
    ]
    let products = ["Hub", "Tokenizers"].map { Target.Dependency.product(name: $0, package: "swift-transformers") }
#else
    let packages: [Package.Dependency] = []
    let products: [Target.Dependency] = []
#endif

let package = Package(
    name: "EdgeKiln",
    platforms: [.iOS(.v18), .macOS(.v15)],
    products: [.library(name: "EdgeKiln", targets: ["EdgeKiln"])],
    dependencies: packages,
    targets: [
        .target(name: "EdgeKiln", dependencies: products),
        .executableTarget(name: "Driver", dependencies: ["EdgeKiln"], path: "Tests/Driver"),
    ]
)
