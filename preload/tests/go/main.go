// Uses libcudart through cgo. It must print the same with and without the preloaded library.
package main

/*
#cgo CFLAGS: -I${SRCDIR}/..
#cgo LDFLAGS: -l:libcudart.so.13
#include <stdlib.h>
#include "cuda.h"
*/
import "C"

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"math/rand"
	"runtime"
	"syscall"
	"unsafe"
)

const size = 12<<20 + 345

func tell(question string, status, wanted C.int) {
	fmt.Printf("%s: status %d %s, last error %d\n", question, status, promised(status == wanted), C.cudaGetLastError())
}

func promised(isTrue bool) string {
	if isTrue {
		return "right"
	}
	return "WRONG"
}

func main() {
	// The current context and the last error are a thread's.
	runtime.LockOSThread()
	var device, pinned unsafe.Pointer
	tell("allocate on the device", C.cudaMalloc(&device, size), 0)

	// CUDA keeps a registered address after the call, so it may not be one of Go's.
	pages, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	if err != nil {
		panic(err)
	}
	start := unsafe.Pointer(&pages[0])
	for turn := int64(0); turn < 2; turn++ {
		tell("register", C.cudaHostRegister(start, size, 0), 0)
		tell("register again", C.cudaHostRegister(start, size, 0), 712)
		tell("unregister", C.cudaHostUnregister(start), 0)
		tell("unregister again", C.cudaHostUnregister(start), 713)

		sent, back := make([]byte, size), make([]byte, size)
		rand.New(rand.NewSource(turn)).Read(sent)
		tell("up", C.cudaMemcpy(device, unsafe.Pointer(&sent[0]), size, C.UP), 0)
		runtime.GC()
		tell("down", C.cudaMemcpy(unsafe.Pointer(&back[0]), device, size, C.DOWN), 0)
		fmt.Printf("checksum %08x %s\n", crc32.ChecksumIEEE(back), promised(bytes.Equal(sent, back)))

		tell("allocate", C.cudaHostAlloc(&pinned, size, 0), 0)
		tell("down to that", C.cudaMemcpy(pinned, device, size, C.DOWN), 0)
		fmt.Println("bytes", promised(bytes.Equal(sent, unsafe.Slice((*byte)(pinned), size))))
		tell("free", C.cudaFreeHost(pinned), 0)
		tell("free again", C.cudaFreeHost(pinned), 1)
	}
	fmt.Println("the end")
	// Go's own exit runs no C destructor, so it would print no report.
	C.exit(0)
}
