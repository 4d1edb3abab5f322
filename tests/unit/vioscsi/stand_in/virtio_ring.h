/* As much of Windows, Storport and the virtio library as the toy driver and our edits use. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef void *PVOID;
typedef char *PUCHAR;
typedef uint8_t UCHAR, BOOLEAN;
typedef uint16_t USHORT;
typedef uint32_t ULONG, *PULONG;
typedef int32_t LONG;
typedef int VirtIODevice;
typedef struct { int64_t QuadPart; } PHYSICAL_ADDRESS;
typedef struct {
	ULONG MaximumTransferLength, NumberOfPhysicalBreaks;
} PORT_CONFIGURATION_INFORMATION, *PPORT_CONFIGURATION_INFORMATION;
typedef struct {
	ULONG NumberOfElements;
	struct { PHYSICAL_ADDRESS PhysicalAddress; ULONG Length; } List[1024];
} STOR_SCATTER_GATHER_LIST, *PSTOR_SCATTER_GATHER_LIST;
typedef struct {
	ULONG function, flags, status, length, completions;
	PSTOR_SCATTER_GATHER_LIST list;
	PVOID extension;
} SCSI_REQUEST_BLOCK, *PSCSI_REQUEST_BLOCK;

enum { FALSE, TRUE };
enum { SP_RETURN_FOUND = 1, SP_RETURN_ERROR };
enum { SRB_STATUS_SUCCESS = 1, SRB_STATUS_ERROR = 4, SRB_STATUS_INVALID_REQUEST = 6 };
enum { SRB_FUNCTION_IO_CONTROL = 2, SRB_FUNCTION_WMI, SRB_FLAGS_DATA_OUT = 0x80 };

#define IN
#define OUT
#define PAGE_SIZE 4096
#define SCSI_MINIMUM_PHYSICAL_BREAKS 16
#define SP_UNINITIALIZED_VALUE (~0u)
#define min(a, b) ((a) < (b) ? (a) : (b))
#define C_ASSERT(condition) _Static_assert(condition, #condition)
#define FIELD_OFFSET offsetof
#define CHECKFLAG(bits, bit) (((bits) & (bit)) != 0)
#define RtlZeroMemory(to, bytes) memset(to, 0, bytes)
#define RtlCopyMemory memcpy
#define RhelDbgPrint(level, ...) ((void)snprintf(NULL, 0, __VA_ARGS__))
#define EXIT_FN()
#define LogError(...) (errors_logged++)
#define SRB_EXTENSION(srb) ((srb)->extension)
#define SRB_FUNCTION(srb) ((srb)->function)
#define SRB_FLAGS(srb) ((srb)->flags)
#define SRB_SET_SRB_STATUS(srb, value) ((srb)->status = (value))
#define SRB_SET_DATA_TRANSFER_LENGTH(srb, value) ((srb)->length = (value))
#define CompleteRequest(adapter, srb) ((void)(adapter), (srb)->completions++)
#define StorPortNotification(kind, adapter, srb) CompleteRequest(adapter, srb)
#define StorPortAllocateRegistryBuffer(adapter, bytes) malloc(*(bytes))
#define StorPortFreeRegistryBuffer(adapter, buffer) free(buffer)
#define StorPortRegistryRead(adapter, name, global, type, buffer, bytes) look_up(name, buffer)
/* The second request queue is the small one. */
#define virtio_query_queue_allocation(vdev, index, entries, ring_bytes, heap_bytes) \
	(*(entries) = (index) == 3 ? device.ring : 1024, *(ring_bytes) = *(heap_bytes) = 1)
